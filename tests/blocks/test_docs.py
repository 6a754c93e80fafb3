import re
from pathlib import Path

from kvgrove.bench.traces import read_trace

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_examples_run_and_their_assertions_hold():
    programs = examples("blocks.md", "python")
    assert programs
    exec("\n".join(programs), {})


def test_the_example_trace_reads(tmp_path):
    (line,) = examples("cache-sizing.md", "json")
    (tmp_path / "trace.jsonl").write_text(line)
    assert [request.prompt_tokens for request in read_trace(tmp_path)] == [1100]
