"""The manual's Python samples run, in order, as one script for each page.

A block that is fenced as ```python title="fragment" is only compiled.
"""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```python(?P<info>[^\n]*)\n(?P<code>.*?)^ *```", re.MULTILINE | re.DOTALL)


def samples(text):
    """For each block: how many lines come before its code, the code, and whether it runs."""
    for block in FENCE.finditer(text):
        before = text.count("\n", 0, block.start("code"))
        yield before, textwrap.dedent(block["code"]), 'title="fragment"' not in block["info"]


def script(text):
    """The blocks that run, each on the lines that it has in the page."""
    source = ""
    for before, code, runs in samples(text):
        if runs:
            source += "\n" * (before - source.count("\n")) + code
    return source


def read(page):
    return page.read_text(encoding="utf-8")


def pages_with(content, marks=lambda text: ()):
    chosen = [page for page in PAGES if content(read(page))]
    return [pytest.param(page, id=page.name, marks=marks(read(page))) for page in chosen]


def gpu_if_named(text):
    return [pytest.mark.gpu] if re.search(r"\bcuda\b", script(text)) else []


def test_a_script_keeps_line_numbers_and_leaves_out_fragments_and_other_languages():
    page = '```python\na\n```\n```python title="fragment"\nb\n```\n```sh\nc\n```\n'
    page += "  ```python\n  d\n  ```\n"
    assert script(page) == "\na" + "\n" * 9 + "d\n"


@pytest.mark.parametrize("page", pages_with(FENCE.search))
def test_every_sample_compiles(page):
    for before, code, _ in samples(read(page)):
        compile("\n" * before + code, str(page), "exec")


@pytest.mark.parametrize("page", pages_with(script, marks=gpu_if_named))
def test_the_samples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    # From a file, because TorchScript reads the source of what it compiles.
    file = tmp_path / f"{page.stem}_samples.py"
    file.write_text(script(read(page)), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(file), run_name="__main__")
