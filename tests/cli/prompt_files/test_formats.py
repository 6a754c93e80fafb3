import csv
import io
import json
import sys
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from kvgrove.cli.prompt_files import formats
from kvgrove.cli.prompt_files.formats import Format, read_rows
from kvgrove.runtime import lines
from tests.workloads.sample_traces import as_lines

ROWS = [{"id": "1", "prompt": 'Grüße, "世界"; a\tb'}, {"id": "2", "prompt": " two\n\nlines \u2028"}]
CHAT = [{"role": "user", "content": "Hi"}]


def as_table(rows, delimiter=",", **style):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, **style)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    def run(name, content, *args, **options):
        data = content.encode() if isinstance(content, str) else content
        if name == "-":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            (tmp_path / name).write_bytes(data)
        rows = read_rows(Path(name) if name == "-" else tmp_path / name, *args, **options)
        return [row.record for row in rows]

    return run


SAVED = {
    "lines.jsonl": as_lines(ROWS),
    "lines.json": as_lines(ROWS).replace("\n", "\r\n \r\n"),
    "array.JSON": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": as_table(ROWS),
    "semicolons.csv": as_table(ROWS, ";"),
    "quoted.csv": as_table(ROWS, quoting=csv.QUOTE_ALL),
    "stated.csv": "sep=|\r\n" + as_table(ROWS, "|"),
    "padded.csv": as_table(ROWS, lineterminator=",\r\n") + ",,\r\n  \r\n",
    "tabs.tsv": as_table(ROWS, "\t"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_every_format_gives_the_same_rows_under_any_name(read, saved):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        for name in (saved, "in.txt", "-"):
            assert read(name, SAVED[saved].encode(encoding)) == ROWS, (name, encoding)


@pytest.mark.parametrize("name", ["in.parquet", "in.pq", "-"])
def test_parquet(read, name):
    rows = [{"prompt": CHAT, "extra_info": {"index": index}} for index in range(300)]
    assert read(name, as_parquet(rows)) == rows


@settings(max_examples=50)
@given(
    st.lists(st.text(",;\t\"' \n\\aé").filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([{}, {"id": "1"}]),
)
def test_any_text_survives_a_spreadsheet(read, prompts, delimiter, others):
    rows = [{"prompt": prompt} | others for prompt in prompts]
    assert read("in.csv", as_table(rows, delimiter)) == rows


@pytest.mark.parametrize(
    "first",
    ["Hello, world", "{a} \u2028 b", "[INST] Hi", "[1] says", '{"a": 1} means?', '"Hi"', "1,2,3"],
)
def test_text_stays_text(read, first):
    expected = [{"prompt": first}, {"prompt": " a,b "}]
    assert read("in.txt", f"\r\n{first}\r\n \r\n a,b ") == expected


def test_a_header_is_known_without_a_prompt_column(read):
    assert read("-", "id,question\n1,Why?") == [{"id": "1", "question": "Why?"}]
    assert read("-", "The question\nWhy?", field="The question") == [{"The question": "Why?"}]
    assert read("in.csv", 'id, prompt \n1, "a, b"') == [{"id": "1", "prompt": "a, b"}]
    assert read("in.csv", ",prompt\n0,a") == [{"column 1": "0", "prompt": "a"}]


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("header", [["ID", "Question Text"], ["Item no", "Score (1-5)"]])
def test_a_header_may_have_names_of_several_words(read, header, separator):
    text = f"{separator.join(header)}\n1{separator}Why?"
    assert read("-", text) == [dict(zip(header, ["1", "Why?"], strict=True))]


def test_short_sentences_with_commas_are_no_table(read):
    prompts = ["Hello there, my friend", "Well, why not"]
    assert read("-", "\n".join(prompts)) == [{"prompt": each} for each in prompts]


def test_a_table_under_a_title_is_not_text(read):
    assert read("-", "My prompts,\nid,prompt")[0].keys() == {"My prompts", "column 2"}


def test_the_format_can_be_named(read):
    assert read("in.csv", '{"a": 1}', Format.text) == [{"prompt": '{"a": 1}'}]


def test_bare_json_values_are_prompts(read):
    assert read("-", json.dumps(["a", CHAT])) == [{"prompt": "a"}, {"prompt": CHAT}]
    assert read("-", as_lines([CHAT])) == [{"prompt": CHAT}]
    assert read("-", as_lines([CHAT, CHAT])) == [{"prompt": CHAT}] * 2
    assert read("in.jsonl", as_lines([[1, 2]])) == [{"prompt": [1, 2]}]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_headers_of_joined_tables_are_no_prompts(read, mark):
    joined = f"{mark}id,prompt\n1,a\n{mark}id,prompt\n2,b\n"
    assert read("-", joined) == [{"id": "1", "prompt": "a"}, {"id": "2", "prompt": "b"}]


def test_a_long_cell_is_read_and_the_csv_module_is_left_as_it_was(read):
    usual = csv.field_size_limit()
    assert read("in.csv", "prompt\n" + "x" * 2 * usual) == [{"prompt": "x" * 2 * usual}]
    assert csv.field_size_limit() == usual


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", 'id,prompt\n1,"a\nb"\n2,c, d', "line 4: it has 3 cells"),
        ("in.csv", 'id,prompt\n1,"a\n2,b', "line 2: its quotes"),
        ("in.csv", "prompt,prompt\na,b", "'prompt' twice"),
        ("in.csv", "id,prompt\n", "holds no prompts"),
        ("in.csv", "prompt\ncafé au lait".encode("cp1252"), "line 2: not UTF-8"),
        ("in.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not JSON"),
        ("in.json", "[" * 100_000, "line 1: not JSON"),
        ("-", '[{"prompt": "a"},\n{"pro', "standard input, line 1: not JSON"),
        ("-", '# exported\n{"prompt": "a"}', "line 1: not JSON"),
        ("-", "{'prompt': 'a'}", "line 1: not JSON"),
        ("-", '{"prompt": "a"},\n{"prompt": "b"}', "line 1: not JSON"),
        ("-", "", "holds no prompts"),
        ("in.parquet", as_parquet(ROWS)[:-9], "cannot be read as Parquet"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_damaged_file_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_parquet_names_its_extra(read, monkeypatch):
    data = as_parquet(ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r'needs pyarrow: pip install "\.\[models]"'):
        read("in.parquet", data)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "weights").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match="over the limit of 1,073,741,824 bytes"):
        read_rows(path)


def test_the_other_limits_are_named(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_FILE_BYTES", 5000)
    monkeypatch.setattr(lines, "MAX_LINE_CHARS", 50)
    monkeypatch.setattr(formats, "MAX_ROWS", 100)
    for content, message in [
        ("a" * 5001, "limit of 5,000 bytes"),
        (as_parquet([{"prompt": "a" * 100}] * 100), "unpacks past the limit of 5,000 bytes"),
        ("a\n" + "b" * 51, "line 2: it is over the limit of 50 characters"),
        ("a\n" * 200, "limit of 100 prompts"),
        ("prompt\n" + "a\n" * 101, "limit of 100 prompts"),
        (as_parquet([{"prompt": "a"}] * 101), "limit of 100 prompts"),
    ]:
        with pytest.raises(ValueError, match=message):
            read("-", content)


def records(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.record for row in read_rows(path)]


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    found = records(tmp_path / "in", 'ID\tGold Question\n1\t"To be" is from which play?\n')
    assert found == [{"ID": "1", "Gold Question": '"To be" is from which play?'}]
    with pytest.raises(ValueError, match="line 2: its quote may open a cell of several lines"):
        records(tmp_path / "in.tsv", 'id\tprompt\n1\t"Go on\n2\tHe is 6"\n')
    code = records(tmp_path / "in.tsv", 'id\tprompt\n1\t"def f():\n\treturn"\n')
    assert code == [{"id": "1", "prompt": "def f():\n\treturn"}]


def test_a_frame_as_pandas_writes_it_by_default(tmp_path):
    frame = {"prompt": {"0": "a", "1": "b"}, "n": {"0": 1, "1": 2}}
    found = records(tmp_path / "in.json", json.dumps(frame))
    assert found == [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 2}]


def test_nanoseconds_need_no_pandas(tmp_path):
    table = pyarrow.table({"prompt": ["a"], "at": pyarrow.array([1], pyarrow.timestamp("ns"))})
    parquet.write_table(table, data := io.BytesIO())
    found = records(tmp_path / "in.parquet", data.getvalue())
    assert found == [{"prompt": "a", "at": "1970-01-01 00:00:00.000000001"}]
