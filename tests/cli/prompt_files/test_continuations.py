import pytest

import kvgrove as kg
from kvgrove.cli.prompt_files.continuations import ScoreReader
from kvgrove.cli.prompt_files.formats import Format, Row
from kvgrove.cli.prompt_files.jobs import JobReader

CHAT = [{"role": "user", "content": "Hi"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("Yes", "No"))
SAMPLE = {"text": "a", "token_ids": [1]}
WRITTEN = {"index": 0, "input": {"Prompt": "Hi", "messages": ""}, "outputs": [SAMPLE]}


def job(record, *keys, format=Format.jsonl):
    return ScoreReader(JobReader(kg.SamplingParams()), keys).read(0, Row("line 7", record, format))


@pytest.mark.parametrize(
    ("record", "keys", "continuations"),
    [
        ({"continuations": ["a", [1, 2], YES], "completion": None}, [], ["a", [1, 2], YES]),
        ({"choices": '["a", "b"]'}, [], ["a", "b"]),
        ({"completion": '["a"]'}, [], ['["a"]']),
        ({"completion": [1, 2]}, [], [[1, 2]]),
        ({"rejected": NO, "chosen": YES}, [], [YES, NO]),
        ({"choices": {"text": ["a", "b"]}}, ["choices.text"], ["a", "b"]),
        ({"A": "a", "suffix": "b", "choices": ["c"]}, ["A", "suffix"], ["a", "b"]),
        ({"answer_ids": [1, 2]}, ["answer_ids"], [[1, 2]]),
    ],
)
def test_a_row_gives_its_continuations(record, keys, continuations):
    made = job({"prompt": "Hi", **record}, *keys)
    assert (made.prompt, made.continuations) == ({"prompt": "Hi"}, continuations)


@pytest.mark.parametrize(
    ("cells", "keys", "continuations"),
    [
        ({"Choices": "['a' 'b']", "completion": ""}, [], ["a", "b"]),
        ({"completion": "[1, 2]"}, [], ["[1, 2]"]),
        ({"chosen": str(YES), "rejected": " 4"}, [], [YES, " 4"]),
        ({"Endings": '["a", "b"]'}, ["endings"], ["a", "b"]),
        ({"choices": "{'text': ['a', 'b']}"}, ["choices.text"], ["a", "b"]),
    ],
)
def test_so_do_cells(cells, keys, continuations):
    assert job({"prompt": "Hi", **cells}, *keys, format=Format.csv).continuations == continuations


def test_a_pair_may_hold_its_prompt():
    made = job({"chosen": CHAT + YES, "rejected": CHAT + NO})
    assert (made.prompt, made.continuations) == ({"messages": CHAT}, [YES, NO])
    made = job({"chosen": "It is a birch", "rejected": "It is a beech"})
    assert made.for_engine(has_template=True) == {"prompt": "It is a"}
    assert made.continuations == [" birch", " beech"]


def test_a_line_of_generate_is_its_row_and_its_samples():
    made = job(WRITTEN)
    assert (made.prompt, made.continuations) == ({"prompt": "Hi"}, [SAMPLE])
    assert made.row.record == WRITTEN
    assert job(WRITTEN, "outputs.text").continuations == ["a"]


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"answer": "a"}, [], "no continuations; its keys are 'prompt', 'answer'"),
        ({"choices": ["a"], "completion": "b"}, [], "choices and completion: choose"),
        ({"chosen": "a"}, [], "nothing under 'rejected'"),
        ({"choices": []}, [], "nothing under 'choices'"),
        ({"choices": ["a", ""]}, [], "continuation 1: it is empty"),
        ({"choices": "a|b"}, [], "choices must be a list"),
        ({"choices": [3, 4]}, [], "choices must be a list of texts"),
        ({"options": [3, 4]}, ["options"], "options must be text"),
        ({"choices": {"text": ["a"]}}, [], "takes dots"),
        ({"completion": 4}, [], "completion must be text"),
        ({"completion": "a", "image": "a.png"}, [], "cannot apply image"),
        ({"prompt": None, "chosen": "a b", "rejected": "c d"}, [], "it has no prompt"),
    ],
)
def test_a_bad_row_is_named(record, keys, message):
    with pytest.raises(ValueError, match=f"line 7.*{message}"):
        job({"prompt": "Hi", **record}, *keys)
