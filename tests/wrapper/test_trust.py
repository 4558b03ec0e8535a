"""An extension that its user vouches for is replayed."""

import pytest
import torch
from gain_library import FUNCTIONS, PLAIN, SYSTEM_CALL, VECTOR, load, objection_to
from native_programs import change_the_gain
from programs import batches

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("form", ["library", "path", "text", "folder", "link", "name"])
def test_an_extension_is_trusted_in_any_form(build, tmp_path, form):
    path = build(VECTOR, name=f"lib{form}.so")
    library, amplify, _ = load(path)
    (tmp_path / "link").symlink_to(path)
    assert "heap" in objection_to(amplify)
    forms = {"library": library, "path": path, "text": str(path), "folder": f"{tmp_path}/"}
    cg.trust_extension({**forms, "link": tmp_path / "link", "name": path.name}[form])
    assert objection_to(amplify) == ""


def test_trust_may_come_after_the_objection_to_a_call(build):
    library, asks, _ = load(build(SYSTEM_CALL, name="libasks.so"))
    plain = load(build(PLAIN))[1]
    assert "(syscall)" in objection_to(lambda x: plain(asks(x)))
    cg.trust_extension(library)
    assert objection_to(lambda x: plain(asks(x))) == ""


def test_trust_in_one_extension_is_none_in_another(build):
    trusted, doubted = (load(build(VECTOR, name=name)) for name in ("libone.so", "libone.so.2"))
    cg.trust_extension(trusted[0])
    assert "libone.so.2" in objection_to(lambda x: doubted[1](trusted[1](x)))


@pytest.mark.gpu
def test_a_trusted_extension_is_replayed_and_its_variables_are_still_guarded(build):
    library, amplify, set_gain = load(build("std::vector<float> table{1};" + PLAIN))
    assert "cg.trust_extension" in change_the_gain(amplify, set_gain, replayed=False).explanation()
    cg.trust_extension(library)
    change_the_gain(amplify, set_gain)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
def test_a_trusted_generator_on_the_heap_is_not_frozen(build):
    source = "static int* const drawn = new int();" + FUNCTIONS % ("", "1 + 1e-4 * ++*drawn")
    (library, draw, _), x = load(build(source)), batches(1)[0]
    cg.trust_extension(library)  # So only the trial stands in the way.
    fast = cg.graphed(lambda x: draw(x.exp()))
    assert len({fast(x).sum().item() for _ in range(24)}) == 24


def test_only_what_is_loaded_can_be_trusted(build):
    for wrong in (build(PLAIN), "", pytest):
        with pytest.raises(ValueError, match="no loaded library"):
            cg.trust_extension(wrong)
    with pytest.raises(TypeError, match="native module"):
        cg.trust_extension(torch.sin)
