"""Runs the Python samples of the README and of docs/.

A page's samples run in order and share their variables. A sample that is no whole program, or
that needs a download or a GPU, follows a line `<!-- not run: the reason -->`, and must only parse.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
SAMPLE = re.compile(
    r"(?P<excuse><!-- not run: .+? -->\s*?)?^ *```python\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE
)


def program(text):
    """A page's runnable samples, each on the lines that it has in the page."""
    source = ""
    for sample in SAMPLE.finditer(text):
        padding = "\n" * (text.count("\n", 0, sample.start("code")) - source.count("\n"))
        extended = source + padding + textwrap.dedent(sample["code"])
        ast.parse(extended)
        if not sample["excuse"]:
            source = extended
    return source


def name(page):
    return str(page.relative_to(ROOT))


def test_samples_keep_their_lines_and_excused_ones_are_left_out():
    text = (
        "```python\na = 1\n```\n<!-- not run: why -->\n\n```python\nb\n```\n```python\nc = 2\n```"
    )
    assert program(text) == "\na = 1\n" + "\n" * 7 + "c = 2\n"
    with pytest.raises(SyntaxError):
        program("<!-- not run: why -->\n```python\nb =\n```")


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=name)
def test_samples_run(page, tmp_path):
    script = tmp_path / f"samples_of_{page.stem}.py"
    script.write_text(program(page.read_text()))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
