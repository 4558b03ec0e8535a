"""What the build left in the package, and whether it fits the torch that is installed."""

from pathlib import Path

import torch

_SHARE = Path(__file__).resolve().parent / "share"
_REINSTALL = (
    "`pip install -v --no-build-isolation --no-cache-dir --no-deps --force-reinstall SOURCE`, "
    "where SOURCE is its folder, sdist or git URL"
)

cmake_prefix_path: str = str(_SHARE / "cmake")
"""The folder to put on ``CMAKE_PREFIX_PATH`` for ``find_package(cudagraph_ext)``."""


def check_torch() -> None:
    """Raise ``ImportError`` unless this is the torch that the extension was compiled against.

    The extension uses internals with no stable ABI, and a mismatch would load without complaint.
    """
    if torch.version.cuda is None:
        raise ImportError(
            f"torch_cudagraph_ext needs a CUDA build of torch, but torch {torch.__version__} has "
            "no CUDA. Install one from https://pytorch.org/get-started/locally/; it also works on "
            "a machine with no GPU."
        )
    try:
        built_against = (_SHARE / "torch_version.txt").read_text().strip()
    except FileNotFoundError:
        raise ImportError(
            f"torch_cudagraph_ext in {_SHARE.parent} is not built. Run `make build` in its "
            "checkout, or start Python in another folder to use an installed copy."
        ) from None
    if built_against != str(torch.__version__):
        raise ImportError(
            f"torch_cudagraph_ext was built against torch {built_against}, but torch "
            f"{torch.__version__} is installed. Install that torch, or build the extension again "
            f"with {_REINSTALL}."
        )
