"""Attributes that a call reads under names which it puts together."""

import types

import pytest
import torch
from programs import Watched
from torch import nn


def bag():
    return types.SimpleNamespace(gain_0=2.0, other=2.0)


def with_gains(holder):
    holder.gain_0 = holder.other = 2.0
    return holder


def whole(holder, index, name):
    return getattr(holder, name)


def prefixed(holder, index, name):
    return getattr(holder, f"gain_{index}")


def edited(holder, index, name):
    return getattr(holder, f"gain.{index}".replace(".", "_"))


def sliced(holder, index, name):
    return getattr(holder, f"--gain_{index}"[2:])


def joined(holder, index, name):
    return getattr(holder, "_".join((name[:4], f"{index}")))


def joined_from_formats(holder, index, name):
    return getattr(holder, "_".join((f"{name:.4}", f"{index}")))


def formatted_default(holder, index, name):
    return getattr(holder, name, f"none_{index}")


def watch(read, holder):
    # The name is in no constant, where it would be found as it stands.
    name = "".join(("gain", "_0"))
    return Watched(lambda x: x * read(holder, 0, name), torch.ones(2))


def assert_sees_the_gain(watched, owner):
    assert (watched.objection, watched.change) == ("", None)
    owner.gain_0 = 3.0
    assert watched.change is not None


@pytest.mark.parametrize(
    "read", [whole, prefixed, edited, sliced, joined, joined_from_formats, formatted_default]
)
def test_a_name_is_watched_however_it_is_made(read):
    holder = bag()
    assert_sees_the_gain(watch(read, holder), holder)


@pytest.mark.parametrize("read", [whole, prefixed])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(nn.Module, id="module"),
        pytest.param(lambda: type("Settings", (), {}), id="class"),
        pytest.param(type("Settings", (), {"__slots__": ("gain_0", "other")}), id="slots"),
        pytest.param(lambda: types.ModuleType("settings"), id="python module"),
        pytest.param(lambda: torch.ones(1), id="tensor"),
    ],
)
def test_a_computed_name_is_watched_on_any_holder(read, make):
    holder = with_gains(make())
    assert_sees_the_gain(watch(read, holder), holder)


@pytest.mark.parametrize("read", [whole, prefixed])
def test_a_computed_name_is_watched_on_the_holders_class(read):
    cls = with_gains(type("Settings", (), {}))
    assert_sees_the_gain(watch(read, cls()), cls)


@pytest.mark.parametrize("read", [whole, prefixed])
def test_an_attribute_that_appears_under_a_computed_name_is_a_change(read):
    holder = with_gains(type("Settings", (), {}))()
    assert_sees_the_gain(watch(read, holder), holder)


@pytest.mark.parametrize("kind", [lambda name: type(name, (), {}), types.ModuleType])
@pytest.mark.parametrize("name", ["name", "f'gain_{index}'"])
def test_a_container_under_a_computed_name_of_a_global_is_watched(kind, name):
    settings = kind("settings")
    settings.gain_0 = [2.0]
    read = eval(f"lambda _, index, name: getattr(settings, {name})[0]", {"settings": settings})
    watched = watch(read, None)
    assert (watched.objection, watched.change) == ("", None)
    settings.gain_0[0] = 3.0
    assert watched.change is not None


@pytest.mark.parametrize("read", [whole, prefixed])
def test_a_nested_class_under_a_computed_name_is_watched(read):
    preset = type("Preset", (), {"scale": 2.0})
    presets = type("Presets", (), {"gain_0": preset})
    watched = watch(lambda *arguments: read(*arguments).scale, presets)
    assert (watched.objection, watched.change) == ("", None)
    preset.scale = 3.0
    assert watched.change is not None


def test_a_global_with_a_computed_name_is_watched():
    settings = with_gains(types.ModuleType("settings"))
    read = eval("lambda _, index, name: globals()[name]", vars(settings))
    assert_sees_the_gain(watch(read, None), settings)


@pytest.mark.parametrize(
    "read", [prefixed, lambda holder, index, name: getattr(holder, "gain_0", 0)]
)
def test_a_known_beginning_leaves_other_attributes_free(read):
    holder = bag()
    watched = watch(read, holder)
    holder.other = 3.0
    assert watched.change is None
    assert_sees_the_gain(watched, holder)
