import json
import math
import os
import resource
from contextlib import closing
from datetime import date

import pytest

import kvgrove as kg
from kvgrove.cli.prompt_files.formats import Format, Row
from kvgrove.cli.prompt_files.jobs import JobReader
from kvgrove.cli.prompt_files.outputs import OutputFile
from kvgrove.engine.outputs import CompletionOutput, Logprob, RequestOutput

RESULT = RequestOutput(0, None, [], [CompletionOutput(0, "é", [1], None, None, "stop", None)], 0)


def make_jobs(*prompts, n=1, **own):
    rows = [Row("", {"prompt": prompt, **own}, Format.parquet) for prompt in prompts]
    return [JobReader(kg.SamplingParams(n=n)).read(*pair) for pair in enumerate(rows)]


def run(path, jobs):
    """Resume, and give the indices that were done already."""
    with closing(OutputFile(path, jobs, overwrite=False, resume=True)) as file:
        done = set(file.done)
        for job in jobs:
            if job.index not in done:
                file.write(job, RESULT)
        file.finish()
    return done


def test_a_file_cut_anywhere_resumes_to_the_whole(tmp_path):
    path, jobs = tmp_path / "out.jsonl", make_jobs("a", "b")
    run(path, jobs)
    whole = path.read_bytes()
    for size in [*range(20), *range(len(whole) // 2 - 3, len(whole) // 2 + 20), len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert len(run(path, jobs)) == whole[: size + 1].count(b"\n")
        assert path.read_bytes() == whole


def test_values_that_json_lacks_are_written_and_known_again(tmp_path):
    jobs = make_jobs("a", day=date(2020, 1, 2), blob=b"\xff", score=float("nan"))
    run(path := tmp_path / "out.jsonl", jobs)
    written = {"prompt": "a", "day": "2020-01-02", "blob": "/w==", "score": None}
    assert json.loads(path.read_text())["input"] == written
    assert run(path, jobs) == {0}


def test_infinities_are_written_as_json(tmp_path):
    jobs, never = make_jobs("a", low=-math.inf), {1: Logprob(-math.inf, 9, None)}
    sample = CompletionOutput(0, "", [1], -math.inf, [never], "stop", None)
    with closing(OutputFile(path := tmp_path / "out.jsonl", jobs, False, False)) as file:
        file.write(jobs[0], RequestOutput(0, None, [0, 1], [sample], 0, [None, never]))
    line = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert line["input"]["low"] == "-inf"
    assert line["outputs"][0]["token_logprobs"] == [line["prompt_logprobs"][1]["1"]["logprob"]]
    assert line["outputs"][0]["cumulative_logprob"] < -3e38
    assert run(path, jobs) == {0}
    path.write_text(path.read_text().replace('"-inf"', "-Infinity"))  # as the first release has it
    assert run(path, jobs) == {0}


@pytest.mark.parametrize(
    ("jobs", "change", "message"),
    [
        (make_jobs("a", "c"), bytes, "line 2: it belongs to another input"),
        (make_jobs("b", "a"), bytes, "line 1: it belongs to another input"),
        (make_jobs("a"), bytes, "line 2: it belongs to another input"),
        (make_jobs("a", "b", id=1), bytes, "line 1: it belongs to another input"),
        (make_jobs("a", "b", n=2), bytes, "it has n = 1, and this run has 2"),
        (make_jobs("a", "b"), lambda data: data[:20] + b"\n" + data, "line 1: it is not a result"),
        (make_jobs("a", "b"), lambda data: data + b"a note", "line 3: it is not a result"),
        (make_jobs("a", "b"), lambda data: b'{"prompt": "a"}', "line 1: it is not a result"),
        (make_jobs("a", "b"), lambda data: b"precious", "holds no results"),
    ],
)
def test_another_runs_file_is_refused_and_untouched(tmp_path, jobs, change, message):
    run(path := tmp_path / "out.jsonl", make_jobs("a", "b"))
    path.write_bytes(before := change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        run(path, jobs)
    assert path.read_bytes() == before


@pytest.mark.parametrize("done", [0, 1])
def test_of_two_runs_on_one_file_one_stops_and_no_line_is_lost_or_doubled(tmp_path, done):
    path, jobs = tmp_path / "out.jsonl", make_jobs(*"abcd")
    run(path, jobs[:done])
    with closing(OutputFile(path, jobs, overwrite=False, resume=True)) as first:
        late = OutputFile(path, jobs, overwrite=False, resume=True)
        first.write(jobs[done], RESULT)
        with closing(late), pytest.raises(ValueError, match="another program is writing"):
            late.write(jobs[done], RESULT)
        assert run(path, jobs) == set(range(done + 1))
        with pytest.raises(ValueError, match="another program is writing"):
            first.write(jobs[done + 1], RESULT)
    assert [json.loads(line)["index"] for line in path.read_text().splitlines()] == [0, 1, 2, 3]


def test_a_pipe_is_written_to_and_not_resumed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    jobs = make_jobs("a")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with closing(OutputFile(pipe, jobs, overwrite=False, resume=False)) as file:
            file.write(jobs[0], RESULT)
        assert json.loads(reader.read())["index"] == 0
    with pytest.raises(ValueError, match="must then be a file"):
        run(pipe, jobs)


def test_a_full_disk_leaves_only_whole_lines(tmp_path):
    path, jobs = tmp_path / "out.jsonl", make_jobs("a", "b")
    run(path, jobs[:1])
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*out\.jsonl: File too large"):
            run(path, jobs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
