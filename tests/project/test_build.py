"""The check at import that torch is the one that the extension was built against."""

from pathlib import Path

import pytest
import torch

import torch_cudagraph_ext as cg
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


def test_the_version_is_the_one_that_the_cmake_package_was_built_with():
    file = Path(cg.cmake_prefix_path) / "cudagraph_ext" / "cudagraph_ext-config-version.cmake"
    assert f'set(PACKAGE_VERSION "{cg.__version__}")' in file.read_text(encoding="utf-8")
