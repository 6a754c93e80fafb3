import re
from pathlib import Path

import pytest

from kvgrove.workloads.traces import read_trace

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python")], ids=lambda p: p.name)
def test_the_examples_run_and_their_assertions_hold(page):
    exec("\n".join(examples(page, "python")), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors]


def test_the_drawing_is_what_the_command_prints(kvgrove_command):
    (shown,) = examples(ROOT / "docs" / "benchmarking.md", "text")
    command, _, output = shown.partition("\n")
    assert kvgrove_command(*command.split()[2:]).out.strip() == output.strip()


def test_the_example_trace_reads(tmp_path):
    (line,) = examples(ROOT / "docs" / "cache-sizing.md", "json")
    (tmp_path / "trace.jsonl").write_text(line)
    assert [request.prompt_tokens for request in read_trace(tmp_path)] == [1100]
