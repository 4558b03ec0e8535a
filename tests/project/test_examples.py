"""Every example runs, and those that make a claim check it. Without a GPU each exits cleanly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_cudagraph_ext as cg

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
PRETRAINED = {"classify_photo": "CUDAGRAPH_EXT_WEIGHTS", "semantic_search": "CUDAGRAPH_EXT_MINILM"}
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=1",
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_the_example_runs(example, tmp_path):
    variable = PRETRAINED.get(example.stem)
    if variable and torch.cuda.is_available() and not os.environ.get(variable):
        pytest.skip(f"downloads weights; set {variable} to run it")
    launcher = TORCHRUN if example.name.startswith("torchrun") else []
    # The example runs in another folder, and must import the package that is under test.
    paths = [str(Path(cg.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, *launcher, str(example)],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    assert done.stdout.strip(), "it printed nothing"
