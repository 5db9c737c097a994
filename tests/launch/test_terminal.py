import pytest

from blocknas import BlocknasError
from blocknas.launch.terminal import print_line, print_table

RAW_TEXT = "[red]a[/b] :smile: \x1b]0;title\x07\x9b2J\r"
ESCAPED_TEXT = r"[red]a[/b] :smile: \x1b]0;title\x07\x9b2J\r"


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_markup_and_control_characters_are_printed_literally(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    print_line(RAW_TEXT)
    print_table([("被験者", RAW_TEXT), ("two\nlines", 1)])
    assert capsys.readouterr().out.splitlines() == [ESCAPED_TEXT, f"被験者      {ESCAPED_TEXT}", r"two\nlines  1"]
    assert str(BlocknasError(RAW_TEXT)) == ESCAPED_TEXT


def test_long_lines_are_not_wrapped_in_log(capsys):
    print_table([("Report", "x" * 500)])
    assert capsys.readouterr().out == f"Report  {'x' * 500}\n"
