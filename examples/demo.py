"""Wraps torchvision's ResNet-50 in one line, and compares it with eager: times and bits."""

import sys
from statistics import median
from time import perf_counter

import torch
import torchvision

import torch_cudagraph_ext as cg


def milliseconds(model: torch.nn.Module, image: torch.Tensor, calls: int) -> float:
    """The median time of one call, until its result is ready."""
    times = []
    for _ in range(calls):
        began = perf_counter()
        model(image)
        if image.is_cuda:
            torch.cuda.synchronize()
        times.append(perf_counter() - began)
    return median(times) * 1e3


@torch.no_grad()
def main() -> int:
    on_gpu = torch.cuda.is_available()
    device, calls = ("cuda", 100) if on_gpu else ("cpu", 3)
    if on_gpu:
        print(f"ResNet-50 with random weights, batch 1, on {torch.cuda.get_device_name()}")
    else:
        print("No GPU found: ResNet-50 runs on the CPU, where the wrapper just calls the model.")
    torch.backends.cudnn.deterministic = True
    model = torchvision.models.resnet50().to(device).eval()

    fast = cg.graphed(model)

    images = [torch.randn(1, 3, 224, 224, device=device) for _ in range(3)]
    # The wrapper warms up and captures in its first calls, which the median passes over.
    eager, graphed = milliseconds(model, images[0], calls), milliseconds(fast, images[0], calls)
    results = [fast(image) for image in images]
    same = all(map(torch.equal, results, map(model, images)))
    print(f"eager    {eager:8.2f} ms")
    print(f"graphed  {graphed:8.2f} ms" + (f"  ({eager / graphed:.1f} times as fast)" * on_gpu))
    print(f"same bits as eager: {'yes' if same else 'NO'}")
    if on_gpu:
        print(cg.explain(fast))
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
