"""A file from cg.script keeps its options, and opens in every later release."""

import zipfile
from pathlib import Path

import pytest
import torch
import torchscript
from programs import DEVICE, mlp
from torchscript import reloaded, saved_options

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

# From `cg.script(Linear(4, 2), ...)`, with the options below. Every release must open them.
# The fields are those that it has when it is saved again.
VERSION_1 = Path(__file__).parents[2] / "data" / "scripted_v1.pt"
VERSION_1_FIELDS = (
    "name=v1 warmup=3 strict=0 max_graphs=7 max_memory=1073741824 optimize=0 fuse=1 attributes=1 "
    "attribute=8 x=-1 y=0 z=0 op=aten::*"
).split()
VERSION_2_FIELDS = (
    "name=v2 warmup=2 strict=0 optimize=1 fuse=1 attributes=0 pads=2 "
    "dim=0 size=4 size=64 arguments=1 argument=input position=0 value=-1.5 "
    "dim=1 arguments=1 position=0 value=0"
).split()
VERSION_3_FIELDS = "name=v3 warmup=2 strict=0 optimize=1 fuse=0 attributes=0 pads=0".split()


def test_every_option_survives_a_file():
    filters = {"kind": "kernel", "op": "a=b", "module": "", "region": "r\n", "kernel": "é*"}
    rules = [({**filters, "index": 3}, cg.KernelNodeAttribute.cluster_dimension(2, 3, 4))]
    options = {"warmup": 9, "strict": True, "max_graphs": 5, "max_memory": 2**40}
    options |= {"optimize": False, "fuse": False}
    version, fields = saved_options(
        reloaded(cg.script(mlp(), name="n", attributes=rules, **options))
    )
    assert version == 3
    assert dict(field.split("=", 1) for field in fields) == {
        **{key: str(int(value)) for key, value in options.items()},
        **{"name": "n", "attributes": "1", "attribute": "4", "x": "2", "y": "3", "z": "4"},
        **{**filters, "index": "3", "pads": "0"},
    }


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("scripted_v1.pt", [*VERSION_1_FIELDS, "pads=0"]),
        ("scripted_v2.pt", VERSION_2_FIELDS),
        ("scripted_v3.pt", VERSION_3_FIELDS),
    ],
)
def test_a_file_of_each_version_still_opens(name, fields):
    fast = torchscript.load(VERSION_1.with_name(name), map_location=DEVICE)
    for _ in range(8):
        y = fast(torch.ones(1, 4, device=DEVICE))
    assert y.tolist() == [[6.5, 22.5]]
    assert cg.explain(fast).calls == 8
    assert saved_options(fast) == (3, fields)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            b"K\x01ctorch",
            b"K\x04ctorch",
            "format version 4, and this release reads up to version 3",
        ),
        (b"K\x01ctorch", b"K\x00ctorch", "damaged .there is no format version 0"),
        (b"warmup=3", b"warmup=x", "damaged .'warmup' cannot be 'x'"),
        (b"warmup=3", b"warmup=0", "damaged .*warmup"),
        (b"strict=0", b"strict=7", "damaged .'strict' must be 0 or 1"),
        (b"max_graphs", b"max_grapes", "damaged .'max_graphs' is missing"),
        (b"attributes=1", b"attributes=0", "damaged .'attribute=8' is out of place"),
        (b"attribute=8", b"attribute=9", "damaged"),
    ],
)
def test_a_newer_or_damaged_file_gets_a_clear_error(old, new, message, tmp_path):
    path = tmp_path / "changed.pt"
    with zipfile.ZipFile(VERSION_1) as source, zipfile.ZipFile(path, "w") as changed:
        for name in source.namelist():
            data = source.read(name)
            changed.writestr(name, data.replace(old, new) if name.endswith("/data.pkl") else data)
    with pytest.raises(RuntimeError, match=message):
        torchscript.load(path)
