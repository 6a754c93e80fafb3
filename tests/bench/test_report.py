import csv
import json
import os
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from kvgrove.bench import report


def test_outputs_are_checked_before_the_work(tmp_path, monkeypatch):
    report.check_output(None)
    report.check_plot_output(tmp_path / "plot.PNG")
    for path, problem in ((tmp_path, "is a folder"), (tmp_path / "no" / "file", "does not exist")):
        with pytest.raises(ValueError, match=problem):
            report.check_output(path)
    with pytest.raises(ValueError, match="must end in"):
        report.check_plot_output(tmp_path / "plot.txt")
    monkeypatch.setattr(report.os, "access", lambda *_: False)
    with pytest.raises(ValueError, match="read-only"):
        report.check_output(tmp_path / "file")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ValueError, match=r'needs matplotlib: pip install "\.\[plot]"'):
        report.check_plot_output(tmp_path / "plot.png")


def test_no_output_is_an_input_or_another_output_by_any_name(tmp_path):
    (source := tmp_path / "in").write_text("precious")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("in", "soft", "hard", f"../{tmp_path.name}/in"):
        with pytest.raises(ValueError, match="which this command reads"):
            report.check_output(tmp_path / name, trace=[tmp_path / "absent", source])
        with pytest.raises(ValueError, match="they are one file"):
            report.check_output(tmp_path / name, None, source)
    with pytest.raises(ValueError, match="they are one file"):
        report.check_output(tmp_path / "new", tmp_path / "new")
    report.check_output(Path(os.devnull), Path(os.devnull), trace=[Path(os.devnull)])


def test_nor_is_it_the_file_behind_standard_input(tmp_path):
    (source := tmp_path / "in").write_text("precious")
    usual = os.dup(0)
    try:
        with source.open() as file:
            os.dup2(file.fileno(), 0)
        with pytest.raises(ValueError, match=r"overwrite the trace \(standard input"):
            report.check_output(source, trace=[Path("-")])
    finally:
        os.dup2(usual, 0)
        os.close(usual)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_is_written_through(tmp_path, link):
    (real := tmp_path / "real").touch(0o600)
    link(tmp_path / "link", real)
    report.write_json(tmp_path / "link", 1)
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("1\n", 0o600)
    assert real.samefile(tmp_path / "link")


def test_so_are_a_pipe_and_standard_output(tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        report.check_output(pipe)
        report.write_csv(pipe, [{"a": 1}])
        assert (reader.read(), pipe.is_fifo()) == (b"a\r\n1\r\n", True)
    report.write_json(Path("-"), 1)
    report.write_json(Path("/dev/stdout"), 2)
    assert capsys.readouterr().out == "1\n2\n"


def test_a_spreadsheet_shows_text_and_does_not_run_it(tmp_path):
    names = ["=1+1", " @SUM(A1)", "-x", 'a, "b"\nc', "é"]
    report.write_csv(tmp_path / "out.csv", [{"name": name, "value": -1} for name in names])
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'=1+1", "' @SUM(A1)", "'-x", *names[3:]]
    assert {row["value"] for row in rows} == {"-1"}


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    path = tmp_path / "out.json"
    report.write_json(path, {"kept": 1})
    with pytest.raises(ValueError, match="JSON"):
        report.write_json(path, {"lost": float("nan")})

    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(OSError, match="disk full"):
        report.write_json(path, {"lost": 2})
    assert (json.loads(path.read_text()), list(tmp_path.iterdir())) == ({"kept": 1}, [path])


@pytest.mark.parametrize(("name", "magic"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_a_plot_has_the_format_of_its_name(tmp_path, name, magic):
    report.write_plot(tmp_path / name, Figure(figsize=(1, 1)))
    assert (tmp_path / name).read_bytes().startswith(magic)
