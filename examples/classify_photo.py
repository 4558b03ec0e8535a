"""Labels a photograph with a pretrained ResNet-18, wrapped and unwrapped.

    python examples/classify_photo.py [PHOTO] [--weights model.safetensors]

The weights are timm's resnet18.a1_in1k (Ross Wightman, Apache-2.0), from the Hugging Face hub
unless a file is named. The default photograph is "Chelsea the cat" by Stefan van der Walt (CC0),
which comes with scikit-image.
"""

import argparse
import os
import sys
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import torch_cudagraph_ext as cg


def describe(scores: torch.Tensor) -> str:
    probability, index = scores[0].softmax(0).max(0)
    return f"{ImageNetInfo().index_to_description(int(index))} ({float(probability):.1%})"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="default: a cat")
    parser.add_argument(
        "--weights",
        type=Path,
        default=os.environ.get("CUDAGRAPH_EXT_WEIGHTS") or None,
        help="a safetensors file; default: $CUDAGRAPH_EXT_WEIGHTS, or else the hub",
    )
    arguments = parser.parse_args()
    if arguments.weights and not arguments.weights.is_file():
        parser.error(f"no weights file at {arguments.weights}")
    try:
        photo = Image.open(arguments.photo) if arguments.photo else None
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")
    photo = photo.convert("RGB") if photo else Image.fromarray(skimage.data.chelsea())

    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: the wrapper runs eagerly.")
    device = "cuda" if on_gpu else "cpu"
    source = {"file": str(arguments.weights)} if arguments.weights else None
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=source)
    model.to(device).eval()
    x = create_transform(**resolve_model_data_config(model))(photo).unsqueeze(0).to(device)

    fast = cg.graphed(model)
    for _ in range(3):  # Captured on noise, so the photograph is new to the graph.
        fast(torch.randn_like(x))
    expected, scores = model(x), fast(x)

    print(f"eager:   {describe(expected)}")
    print(f"graphed: {describe(scores)}")
    print(cg.explain(fast))
    if not torch.equal(scores, expected):
        sys.exit("The wrapped model gave other scores than eager.")


if __name__ == "__main__":
    main()
