"""`python -m torch_cudagraph_ext`, and the check before the first capture on an untried torch."""

import os
import re
import subprocess
import sys
import warnings

import pytest
import torch
from programs import assert_same_bits, batches, compare, mlp, run_in_fresh_process

import torch_cudagraph_ext as cg
from torch_cudagraph_ext import __main__ as command

FORCED = {"CUDAGRAPH_EXT_SELF_CHECK": "1"}

# Preloaded, each of these takes the place of one function that the mechanism needs.
SABOTAGE = {
    "capture": "int cudaGraphLaunch(void* graph, void* stream) { return 0; }",
    # CUDAGeneratorImpl::philox_offset_per_thread
    "random numbers": "long _ZNK2at17CUDAGeneratorImpl24philox_offset_per_threadEv() { return 0; }",
    # A wait inside a capture neither happens nor fails.
    "recovery": """
        int cudaStreamIsCapturing(void* stream, int* status), cudaDeviceSynchronize(void);
        int cudaStreamSynchronize(void* stream) {
          int capturing = 0;
          cudaStreamIsCapturing(stream, &capturing);
          return capturing ? 0 : cudaDeviceSynchronize();
        }""",
}


def broken(mechanism, folder):
    library = folder / "sabotage.so"
    compiler = ["c++", "-x", "c", "-shared", "-fPIC", "-Wl,-z,lazy", "-o", library, "-"]
    subprocess.run(compiler, input=SABOTAGE[mechanism], text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def run_command(env):
    done = subprocess.run(
        [sys.executable, "-m", "torch_cudagraph_ext"],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout + done.stderr


def verdict(name, output):
    return re.search(rf"^{name}  +(ok|FAILED|not tried)", output, re.M)[1]


def test_without_a_gpu_the_command_gives_the_versions_and_says_what_it_could_not_try():
    status, output = run_command({"CUDA_VISIBLE_DEVICES": ""})
    assert status == 0, output
    assert cg.__version__ in output and torch.__version__ in output
    assert verdict("guards on Python state", output) == "ok"
    assert verdict("random numbers", output) == "not tried"
    assert f"1 passed, 0 failed, {len(command.CHECKS) - 1} not tried" in output


def test_the_command_fails_if_guards_see_nothing(monkeypatch, capfd):
    monkeypatch.setattr("torch_cudagraph_ext._guards.walk.Walk.guards", lambda walk: [])
    monkeypatch.setattr(command, "CHECKS", command.CHECKS[:1])
    monkeypatch.setattr(sys, "argv", ["command"])
    assert command.main() == 1
    assert "a changed attribute went unseen" in capfd.readouterr().out


@pytest.mark.gpu
def test_the_command_passes_on_a_gpu():
    status, output = run_command({})
    assert status == 0 and "0 failed, 0 not tried" in output, output
    assert torch.cuda.get_device_name() in output


@pytest.mark.gpu
@pytest.mark.parametrize("mechanism", SABOTAGE)
def test_the_command_fails_when_a_mechanism_is_broken(mechanism, tmp_path):
    status, output = run_command(broken(mechanism, tmp_path))
    assert status == 1 and verdict(mechanism, output) == "FAILED", output
    assert mechanism == "capture" or verdict("capture", output) == "ok", output


def noisy(wrap):
    model = mlp()
    fast = wrap(lambda x: torch.nn.functional.dropout(model(x)))
    with torch.inference_mode(), torch.autocast("cuda"):
        return [fast(x) for x in batches()], torch.cuda.get_rng_state()


def replays_as_if_nothing_had_been_checked():
    compare(noisy)


@pytest.mark.gpu
def test_the_check_before_a_first_capture_leaves_no_trace():
    run_in_fresh_process(replays_as_if_nothing_had_been_checked, env=FORCED)


def captures_nothing():
    wrappers = []
    torch.manual_seed(0)
    expected = noisy(lambda it: it)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = noisy(lambda it: wrappers.append(cg.graphed(it)) or wrappers[0])
    assert_same_bits(actual, expected)
    report = cg.explain(wrappers[0])
    assert report.replays == 0 and "self-check failed" in report.reasons[0].cause
    assert any("python -m torch_cudagraph_ext" in str(it.message) for it in caught)
    with pytest.raises(cg.CaptureError, match="self-check failed"), cg.Graph().capture():
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("mechanism", SABOTAGE)
def test_after_a_failed_check_wrappers_run_eagerly_and_say_why(mechanism, tmp_path):
    run_in_fresh_process(captures_nothing, env={**FORCED, **broken(mechanism, tmp_path)})
