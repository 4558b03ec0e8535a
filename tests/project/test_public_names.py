"""Every public name has a docstring, a place in the reference and, if it is a binding, a stub."""

import ast
import dataclasses
import enum
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import pytest
import torch

import torch_cudagraph_ext as cg

REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
STUB = ast.parse(Path(cg.__file__).with_name("_C.pyi").read_text(encoding="utf-8"))
CLASSES = [name for name in cg.__all__ if inspect.isclass(getattr(cg, name))]


def public(names):
    return {name for name in names if not name.startswith("_")}


def data_members(cls):
    """Fields and enum members. They can have no docstring, so their class's stands for them."""
    if issubclass(cls, enum.Enum):
        return set(cls.__members__)
    if dataclasses.is_dataclass(cls):
        return public(field.name for field in dataclasses.fields(cls))
    return set()


def prose(value):
    """The docstring, without the signature that pybind11 or dataclasses may have put there."""
    name = re.escape(getattr(value, "__name__", ""))
    return re.sub(rf"\A{name}\(.*", "", value.__doc__ or "").strip()


def quoted_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def declared(scope):
    """The public names that a module or class of the stub declares, with their nodes."""
    named = {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name: node
        for node in scope.body
        if isinstance(node, ast.AnnAssign | ast.ClassDef | ast.FunctionDef)
    }
    return {name: named[name] for name in public(named)}


def test_all_lists_exactly_the_public_names_of_the_package():
    assert sorted(public(vars(cg))) == sorted(cg.__all__)


def test_a_generated_signature_does_not_pass_for_a_docstring():
    assert prose(dataclasses.make_dataclass("Bare", ["field"])) == ""
    assert prose(cg._C._scramble_overlap) == ""


def test_every_function_class_method_and_property_has_a_docstring():
    values = {name: getattr(cg, name) for name in cg.__all__ if callable(getattr(cg, name))}
    for name in CLASSES:
        cls = values[name]
        for member in public(vars(cls)) - data_members(cls):
            values[f"{name}.{member}"] = getattr(cls, member)
    assert [name for name, value in values.items() if not prose(value)] == []


def test_the_reference_has_every_name_and_every_option_of_a_wrapper():
    options = {*inspect.signature(cg.graphed).parameters, *inspect.signature(cg.script).parameters}
    assert {*cg.__all__, *options} - quoted_words(REFERENCE) == set()


@pytest.mark.parametrize("name", CLASSES)
def test_one_section_of_the_reference_has_a_class_and_all_its_members(name):
    cls = getattr(cg, name)
    wanted = {name} | public(vars(cls)) | data_members(cls)
    missing = [wanted - quoted_words(section) for section in REFERENCE.split("\n## ")]
    assert min(missing, key=len) == set()


def test_the_reference_has_the_environment_variable_of_every_option():
    variables = {f"CUDAGRAPH_EXT_{field.upper()}" for field in data_members(cg.BackendOptions)}
    assert variables - quoted_words(REFERENCE) == set()


def test_the_reference_gives_exactly_the_schemas_of_the_operators():
    filters = re.search(r"FILTERS stands for `(.*?)`", REFERENCE)[1]
    listed = re.findall(r"^\w+\(.*\) -> .*$", REFERENCE, re.MULTILINE)
    registered = [
        str(schema).removeprefix("cudagraph_ext::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("cudagraph_ext::")
    ]
    assert sorted(line.replace("FILTERS", filters) for line in listed) == sorted(registered)


def test_the_stub_declares_exactly_the_public_names_of_the_bindings():
    assert set(declared(STUB)) == public(vars(cg._C))


@pytest.mark.parametrize(
    "name", sorted(name for name, node in declared(STUB).items() if isinstance(node, ast.ClassDef))
)
def test_the_stub_declares_exactly_the_public_members_of_a_bound_class(name):
    cls = getattr(cg._C, name)
    inherited = public(dir(Sequence)) if issubclass(cls, Sequence) else set()
    assert set(declared(declared(STUB)[name])) | inherited == public(vars(cls))
