from kvgrove.cli.terminal import printable, progress, say, show_table

HOSTILE = "[bold]x[/bold] :smile: \x1b[31m\u202e"
SHOWN = r"[bold]x[/bold] :smile: \x1b[31m\u202e"


def test_only_control_characters_are_spelled_out():
    assert printable("é 中\t\n") == r"é 中\t\n"


def test_text_is_shown_and_not_obeyed(capsys):
    say(HOSTILE)
    say("x" * 1000, stderr=True)
    assert capsys.readouterr() == (SHOWN + "\n", "x" * 1000 + "\n")


def test_a_wide_table_keeps_its_rows_whole_in_a_file(capsys):
    show_table(["name", "value"], [[HOSTILE + "y" * 100, "1.5"]])
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "1.5" in line]
    assert SHOWN + "y" * 100 in row


def test_progress_is_silent_without_a_terminal(capsys):
    assert list(progress([1, 2], "Counting")) == [1, 2]
    assert capsys.readouterr() == ("", "")
