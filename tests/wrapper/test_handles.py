"""A call that may give an extension a handle to its state runs eagerly."""

import ctypes
import functools
import types

import numpy as np
import pytest
import torch
from gain_library import PLAIN, load, objection_to
from native_programs import (
    SEES_EVERY_CALL,
    change_the_gain,
    current_stream,
    launcher,
    on_a_tensor,
)
from programs import WIDTH, batches, compare, randn

pytestmark = pytest.mark.usefixtures("no_grad")

HANDLES = """
extern "C" float* create() { return new float(1); }
extern "C" void set_gain(float value, float* handle) { *handle = value; }
extern "C" void amplify(float* handle, float* data, void* stream) { launch(data, *handle, stream); }
"""


@pytest.mark.skipif(not SEES_EVERY_CALL, reason="the calls of ctypes are not followed")
def test_a_library_and_a_function_of_numpys_are_no_handles(build):
    library, root = load(build(PLAIN))[0], np.sqrt

    def call(x, name):
        getattr(library, name)(x.data_ptr(), current_stream())
        return x * root(2.0)

    assert objection_to(call, "amplify") == ""


def with_a_handle(library, holder):
    library.create.restype = ctypes.c_void_p
    library.set_gain.argtypes = [ctypes.c_float, ctypes.c_void_p]
    handle, launch = library.create(), launcher(library, "amplify", 3)
    pointer, listed, table = ctypes.c_void_p(handle), [handle], np.array([handle], np.uint64)
    space, bound = types.SimpleNamespace(context=handle), functools.partial(launch, handle)
    run = {
        "a number": lambda *more: launch(handle, *more),
        "a pointer": lambda *more: launch(pointer, *more),
        "a list": lambda *more: launch(listed[0], *more),
        "an array": lambda *more: launch(int(table[0]), *more),
        "an attribute": lambda *more: launch(space.context, *more),
        "a partial": lambda *more: bound(*more),
    }[holder]

    def amplify(x):
        run(x.data_ptr(), current_stream())
        return x

    return amplify, lambda value: library.set_gain(value, handle)


@pytest.mark.parametrize(
    "holder", ["a number", "a pointer", "a list", "an array", "an attribute", "a partial"]
)
def test_a_handle_in_the_state_is_found(build, holder):
    amplify, set_gain = with_a_handle(ctypes.CDLL(str(build(HANDLES))), holder)
    assert "a handle to state on the heap" in objection_to(amplify)
    change_the_gain(amplify, set_gain, replayed=False)


@pytest.mark.parametrize("size", [4, 4096])
def test_a_tensor_on_the_cpu_is_guarded_or_taken_for_a_handle(build, size):
    launch, gains = launcher(ctypes.CDLL(str(build(HANDLES))), "amplify", 3), torch.ones(size)

    def amplify(x):
        launch(gains.data_ptr(), x.data_ptr(), current_stream())
        return x

    assert ("gains)" in objection_to(amplify)) == (size > 4)
    change_the_gain(amplify, gains.numpy().fill, replayed=size == 4)


@pytest.mark.gpu
def test_a_handle_that_only_a_backward_pass_uses_is_found(build):
    amplify, set_gain = with_a_handle(ctypes.CDLL(str(build(HANDLES))), "a number")

    class Amplified(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.exp())
        backward = staticmethod(lambda ctx, gradient: amplify(gradient.contiguous().clone()))

    @torch.enable_grad()
    def program(wrap):
        weight, gradients = randn(WIDTH, requires_grad=True), []
        fast = wrap(lambda x: Amplified.apply(x * weight).sin())
        for gain in (2, 3):
            set_gain(gain)
            gradients += [torch.autograd.grad(fast(x).sum(), weight) for x in batches(12)]
        return gradients

    assert "a handle" in compare(program, replayed=None).explanation()


def test_a_handle_among_the_arguments_is_found_and_another_number_is_not(build):
    library = ctypes.CDLL(str(build(PLAIN + 'extern "C" float* create() { return new float; }')))
    library.create.restype, amplify = ctypes.c_void_p, on_a_tensor(library)
    assert "an argument" in objection_to(lambda x, _: amplify(x), {"handle": library.create()})
    assert objection_to(lambda x, _: amplify(x), {"seed": 1 << 40}) == ""
