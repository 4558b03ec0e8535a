"""The check at import that torch is the one that the extension was built against."""

import pytest
import torch

from torch_cudagraph_ext import _build


def test_another_torch_is_refused_with_both_versions(monkeypatch):
    built_against = str(torch.__version__)
    monkeypatch.setattr(torch, "__version__", "9.9.0+cu130")
    with pytest.raises(ImportError, match="--no-build-isolation") as raised:
        _build.check_torch()
    assert built_against in str(raised.value) and "9.9.0+cu130" in str(raised.value)


def test_a_torch_without_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(ImportError, match="needs a CUDA build of torch"):
        _build.check_torch()


def test_a_checkout_that_is_not_built_says_how_to_build_it(monkeypatch, tmp_path):
    monkeypatch.setattr(_build, "_SHARE", tmp_path / "share")
    with pytest.raises(ImportError, match="make build"):
        _build.check_torch()
