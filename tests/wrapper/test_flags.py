"""No flag of torch's goes unseen, whichever release this is."""

import re
from pathlib import Path

import pytest
import torch
from programs import Watched

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run as dry_run

HEADER = Path(torch.__file__).parent / "include" / "ATen" / "Context.h"
MODES = Path(__file__).parents[2] / "csrc" / "wrapper" / "modes.cpp"

HARMLESS = {
    "a fact of the build or the machine": (
        r"has[A-Z]\w*|version[A-Z]\w*|ck\w*Supported|isXNNPACKAvailable|supportedQEngines|"
        r"blasDefaultBackend"
    ),
    "no setting": (
        r"defaultGenerator|getAcceleratorHooksInterface|getDeviceFromPtr|isPinnedPtr|"
        r"getPinnedMemoryAllocator|getNVRTC|getLevelZero"
    ),
    "another view of float32Precision": (
        r"allowTF32CuDNN|allowTF32CuBLAS|float32MatmulPrecision|rawFloat32Precision"
    ),
    "for the CPU, whose results a graph does not hold": (
        r"userEnabledNNPACK|deterministicMkldnn|allowTF32OneDNN|allowFP16ReductionCPU|qEngine|"
        r"releaseWeightsWhenPrepacking|isDefaultMobileCPUAllocatorSet"
    ),
    "for ROCm": r"immediateMiopen|getROCmFAPreferredBackend|rocmAllowGroupGemm\w*",
    "for warnings and checks": (
        r"areVmapFallbackWarningsEnabled|warnOnAccumulateGradStreamMismatch|"
        r"checkSparseTensorInvariants"
    ),
    "for a stream that a capture moves anyway": r"overrideStaleCaptureStream",
}


def getters(header):
    """The public functions of `at::Context` that return something, but for the setters."""
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", header)
    public = re.search(r"class TORCH_API Context \{(.*?)\n private:", text, re.S)[1]
    declared = re.findall(r"^  (\S[^;({]*?[\s&*])(\w+)\(", public, re.M)
    return {
        name for kind, name in declared if "void" not in kind and not re.match("set[A-Z]", name)
    }


def unseen(header):
    seen = set(re.findall(r"(?:&Context::|\bc\.)(\w+)", MODES.read_text(encoding="utf-8")))
    harmless = "|".join(HARMLESS.values())
    return {name for name in getters(header) - seen if not re.fullmatch(harmless, name)}


def test_every_getter_of_torchs_context_is_in_the_signature_or_harmless():
    assert unseen(HEADER.read_text(encoding="utf-8")) == set()


def test_a_new_getter_would_be_noticed():
    new = "  std::optional<int>\n  fasterKernels(\n  int level) const;\n  bool userEnabledCuDNN("
    header = HEADER.read_text(encoding="utf-8").replace("  bool userEnabledCuDNN(", new)
    assert unseen(header) == {"fasterKernels"}


@pytest.mark.parametrize(
    ("getter", "setter", "value"),
    [
        ("_get_cudnn_depthwise_kernel", "_set_cudnn_depthwise_kernel", "native"),
        ("_get_cublaslt_prefer_grouped_gemm", "_set_cublaslt_prefer_grouped_gemm", True),
        ("_get_fa4_sdp_enabled", "_set_sdp_use_fa4", True),
        ("_get_native_aot_enabled", "_set_native_aot_enabled", False),
        pytest.param(
            "_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize", 0, marks=pytest.mark.gpu
        ),
    ],
)
def test_a_flag_of_a_later_release_is_in_the_signature(getter, setter, value):
    if not hasattr(torch._C, getter):
        pytest.skip("this torch has no such flag")
    callee, previous = cg.graphed(torch.sin)._cg_call, getattr(torch._C, getter)()
    before = dry_run.signature(callee, ())
    getattr(torch._C, setter)(value)
    try:
        assert dry_run.signature(callee, ()) != before
    finally:
        getattr(torch._C, setter)(previous)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no kernels in Python")
def test_torchs_own_kernels_in_python_are_followed_and_their_switch_is_watched():
    from torch._native import registry
    from torch._native.ops.bmm_outer_product import triton_impl

    def multiply(left, right):
        return left * right

    # As torch does for the GPU, with its own condition.
    registry.register_op_override(
        "triton", "aten", "bmm", "CPU", triton_impl._bmm_outer_product_cond, multiply
    )
    registry.reenable_op_overrides(enable_op_symbols="bmm")
    registry._register_all_overrides()
    try:
        x = torch.ones(2, 3, 3)
        torch.bmm(x, x)
        watched = Watched(lambda x: torch.bmm(x, x), x)
        assert watched.objection == "" and watched.change is None
    finally:
        registry.deregister_op_overrides(disable_dispatch_keys="CPU")
    assert watched.change is not None


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot ask a CPU stream")
def test_a_stream_that_is_asked_about_a_capture_would_tell_the_truth_and_is_an_objection():
    watched = Watched(lambda x: x.sin() * torch.Stream("cpu").is_capturing(), torch.ones(2))
    assert "being captured" in watched.objection
