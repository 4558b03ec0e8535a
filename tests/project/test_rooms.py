"""The folders are those of the contributors' guide, and each uses only those above it."""

import ast
import graphlib
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CSRC, PACKAGE = ROOT / "csrc", ROOT / "torch_cudagraph_ext"
GUIDE = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")

# Each row of the guide's table is a room, which may have several folders.
ROOMS = [
    re.findall(r"`csrc/([\w/]+)`", row) for row in re.findall(r"^\| (`csrc/.*?) \|", GUIDE, re.M)
]
LEVELS = {folder: level for level, room in enumerate(ROOMS) for folder in room}
SOURCES = sorted(it for it in CSRC.glob("*/**/*") if it.is_file())
MOST_SOURCES = 17


def folder_of(file):
    return file.parent.relative_to(CSRC).as_posix()


def included(file, opening):
    return re.findall(rf'^#include {opening}(.+)[">]', file.read_text(encoding="utf-8"), re.M)


def test_the_guide_lists_exactly_the_folders_that_there_are():
    assert {folder_of(file) for file in SOURCES} == set(LEVELS)


def test_no_file_includes_one_from_a_later_room():
    upward = [
        f"{file.relative_to(CSRC)} includes {name}"
        for file in SOURCES
        for name in included(file, '"')
        if LEVELS[folder_of(Path(os.path.normpath(file.parent / name)))] > LEVELS[folder_of(file)]
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("before", "forbidden"),
    [
        ("driver", r"[./]"),
        ("compat", r"^(ATen|c10|torch)/"),
        ("frontends/python", r"(?i)python|pybind"),
    ],
)
def test_a_library_is_not_used_before_its_room(before, forbidden):
    early = [file for file in SOURCES if LEVELS[folder_of(file)] < LEVELS[before]]
    uses = [(file.name, name) for file in early for name in included(file, "<")]
    assert uses and [use for use in uses if re.search(forbidden, use[1])] == []


@pytest.mark.parametrize("folder", LEVELS)
def test_a_folder_stays_small(folder):
    sources = [it for it in SOURCES if folder_of(it) == folder and it.suffix != ".h"]
    assert len(sources) <= MOST_SOURCES


def test_every_folder_of_tests_is_named_after_a_room():
    files = [*(ROOT / "tests").rglob("test_*.py"), *(ROOT / "tests").rglob("*_test.cpp")]
    folders = {file.parent.relative_to(ROOT / "tests").as_posix() for file in files}
    assert folders - set(LEVELS) == {"benchmarks", "project"}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            base = file.parents[node.level - 1].joinpath(*filter(None, [node.module]))
            base = base.parent / base.name.replace(".", "/")
            for module in (base, *(base / alias.name for alias in node.names)):
                if module.with_suffix(".py").is_file():
                    yield module.with_suffix(".py")


def test_the_python_package_has_no_circle_of_imports():
    imports = {file: set(imported_by(file)) for file in PACKAGE.rglob("*.py")}
    assert PACKAGE / "_guards" / "state.py" in imports[PACKAGE / "_segments.py"]
    graphlib.TopologicalSorter(imports).prepare()
