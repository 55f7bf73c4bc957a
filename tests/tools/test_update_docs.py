"""The docs' tables of figures are printed from the benchmark's JSON lines."""

import json

import pytest

import update_docs
from tests.support import ROOT

PAGE = "Before.\n\n<!-- figures: selections ms us | headline m3-128K@mma_sync -->\n\nAfter.\n"


def line(case, ms, **fields):
    """A row with only the keys that the first release wrote."""
    row = {"case": case, "variant": "", "device": "GPU", "build": "sm_90a, wgmma", "ms": ms}
    return json.dumps(row | fields) + "\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/figures.jsonl").write_text(line("m3-32K", 1.5) + line("m3-128K", 9))
    (tmp_path / "README.md").write_text(PAGE)
    return tmp_path


def test_the_docs_show_the_stored_figures():
    figures = update_docs.read_figures([ROOT / "benchmarks/figures.jsonl"])
    for page in update_docs.pages(ROOT):
        text = page.read_text("utf-8")
        assert update_docs.rewrite(text, figures) == text, "run benchmarks/update_docs.py"


def test_a_case_s_latest_time_counts(root):
    failed = json.dumps({"case": "m3-32K", "failures": {"case": "no memory"}}) + "\n"
    lines = line("m3-128K", 20.04) + line("m3-128K", 130, build="sm_90a, mma_sync") + failed
    lines += line("m3-128K", 7, peer="vllm") + line("m3-128K", 300, build="sm_90a, wgmma, 99 KiB")
    lines += line("m3-128K", 400, build="sm_90a, mma_sync, 99 KiB")
    (root / "new.jsonl").write_text(lines + "\n", "utf-8-sig", newline="\r\n")
    for results in ([root / "new.jsonl"], []):
        update_docs.update(root, results)
        assert (root / "README.md").read_text("utf-8") == PAGE.replace(
            "After.",
            "| case | selections | ms | µs |\n"
            "|---|---|---|---|\n"
            "| `m3-32K` | random | 1.50 | 1,500 |\n"
            "| `m3-128K` | random | 20.0 | 20,040 |\n"
            "| `m3-128K@mma_sync` | random | 130 | 130,000 |\n\nAfter.",
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [(line("m3-8K", 1, device="Other"), "one device"), ("\nm3-8K  7.01", "line 2 is not a row")],
)
def test_wrong_results_change_nothing(root, text, message):
    before = (root / "benchmarks/figures.jsonl").read_text()
    (root / "new.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        update_docs.update(root, [root / "new.jsonl"])
    assert (root / "benchmarks/figures.jsonl").read_text() == before
    assert (root / "README.md").read_text() == PAGE
