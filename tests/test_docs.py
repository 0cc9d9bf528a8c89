"""The README's and the manual's Python blocks, and the docstrings' examples, all run.

A page's blocks run in order, as one program, in an empty folder. A block after the comment
`<!-- not run: why -->` is only compiled.
"""

import doctest
import importlib
import re

import pytest

from tests.helpers import ROOT, run_python

BLOCK = re.compile(r"(<!-- not run: .*? -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path):
    blocks = BLOCK.findall(page.read_text())
    for _, code in blocks:
        compile(code, page.name, "exec")
    script = tmp_path / "page.py"
    script.write_text("\n".join(code for not_run, code in blocks if not not_run))
    run_python(script, cwd=tmp_path)


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
