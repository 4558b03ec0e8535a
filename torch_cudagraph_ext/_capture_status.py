"""Keeps a wrapper's capture from code that asks about it, so that it takes eager's path.

Torch and Triton are told the truth: they ask in order to check themselves.
"""

import sys

import torch

from . import _C

_ask_cuda = torch._C._cuda_isCurrentStreamCapturing


def _is_capturing() -> bool:
    if _C._hides_capture() and not _C._is_library_file(sys._getframe(2).f_code.co_filename):
        return False
    return _ask_cuda()


vars(torch.cuda.graphs)["_cuda_isCurrentStreamCapturing"] = _is_capturing
