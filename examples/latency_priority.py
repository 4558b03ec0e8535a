"""A small model beside a batch job that fills the GPU, without and with top priority."""

import statistics

import torch
from torch import nn

import torch_cudagraph_ext as cg


class BatchJob:
    """Fills the GPU from a stream of its own, and counts the steps that it has finished."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.data = torch.rand(2**26, device="cuda")
        self.steps = torch.zeros((), device="cuda")

    def start(self) -> None:
        with torch.cuda.stream(self.stream):
            for _ in range(200):
                self.data.sin_()
                self.steps.add_(1)


def measure(graph: cg.Graph, job: BatchJob, overtaken: torch.Tensor) -> tuple[float, float]:
    """The median milliseconds of a replay, and how many of the job's steps ran meanwhile."""
    stream = torch.cuda.Stream()
    times, steps = [], []
    for _ in range(5):
        torch.cuda.synchronize()
        job.start()
        with torch.cuda.stream(stream):
            graph.replay()
        torch.cuda.synchronize()
        times.append(graph.statistics().last_execution_time_ms)
        steps.append(overtaken.item())
    return statistics.median(times), statistics.median(steps)


@torch.no_grad()
def main() -> None:
    layers = [layer for _ in range(25) for layer in (nn.Linear(128, 128), nn.Tanh())]
    model = nn.Sequential(*layers).cuda()
    x = torch.randn(8, 128, device="cuda")
    expected = model(x)
    job = BatchJob()

    graph = cg.Graph("request")
    with graph.capture():
        before = job.steps + 0
        y = model(x)
        overtaken = job.steps - before

    plain_ms, plain_steps = measure(graph, job, overtaken)
    _, highest = cg.priority_range()
    graph.nodes().set_attribute(cg.KernelNodeAttribute.priority(highest))
    urgent_ms, urgent_steps = measure(graph, job, overtaken)

    print(f"priority  0: {plain_ms:6.2f} ms, while the job ran {plain_steps:.0f} steps")
    print(f"priority {highest}: {urgent_ms:6.2f} ms, while the job ran {urgent_steps:.0f} steps")
    assert torch.equal(y, expected)
    assert urgent_steps < plain_steps


if __name__ == "__main__":
    if torch.cuda.is_available():
        main()
    else:
        print("This example needs a CUDA GPU, and none was found.")
