"""Rows that differ from the dialect detected at the top of the file."""

import numpy as np
import pyarrow.csv
import pytest
from table_inputs import write_csv

from blocknas import BlocknasError
from blocknas.data.tables import delimited_text, read_table

HEADER = "emg,label,note\n"
REGULAR_ROWS = "0.5,rest,\n" * 10
# Each line template, with the label and note that it must give. None means that the line is not a row.
LINE_FORMS = [
    ("{},rest,", ("rest", "")),
    (" {} , rest ,blink;", ("rest", "blink")),
    ("{},task", ("task", "")),
    ("{},task,blink,,", ("task", "blink")),
    ('{},"a,b","say ""go"""', ("a,b", 'say "go"')),
    ('{}, "a,b", "c"', ("a,b", "c")),
    ('{}, "deep sleep",', ("deep sleep", "")),
    ('{},rest,"first\nsecond"', ("rest", "first second")),
    ('{},"first\nsecond"', ("first second", "")),
    ("# paused", None),
    ("", None),
    (",,", None),
    (" ", None),
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited_text, "_BLOCK_LENGTH", 256)


def generate_mixed_table(seed):
    """Return the text and its expected rows. The first 200 lines, which determine the dialect, have no notes."""
    rng = np.random.default_rng(seed)
    lines = ["A title", "emg,label,"]
    expected_rows = []
    form_indices = [0] * 200 + rng.integers(len(LINE_FORMS), size=300).tolist()
    for index, form_index in enumerate(form_indices):
        template, cells = LINE_FORMS[form_index]
        lines.append(template.format(index + 0.5))
        if cells:
            expected_rows.append((index + 0.5, *cells))
    return "\n".join(lines) + "\n", expected_rows


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("seed", range(3))
def test_irregular_rows_keep_file_order(tmp_path, small_blocks, seed, newline):
    text, expected_rows = generate_mixed_table(seed)
    path = tmp_path / "s1.csv"
    path.write_text(text, newline=newline)
    table = read_table(path, string_columns=[])
    rows = zip(table.parse_numbers("emg"), table.data[1].to_pylist(), table.data[2].to_pylist(), strict=True)
    assert list(rows) == expected_rows


@pytest.mark.parametrize("seed", range(3))
def test_ragged_row_error_names_line_number(tmp_path, small_blocks, seed):
    text, _ = generate_mixed_table(seed)
    line_number = text.count("\n") + 1
    with pytest.raises(BlocknasError, match=f"line {line_number} has 1 of 3 fields"):
        read_table(write_csv(tmp_path / "s1.csv", text + "0.5\n" + REGULAR_ROWS))


@pytest.mark.parametrize(
    ("last_line", "last_value"), [("1.5,rest,", 1.5), ("NA,rest,", np.nan), ("1.5,rest", 1.5), ("# end", 0.5)]
)
def test_file_is_parsed_once(tmp_path, monkeypatch, last_line, last_value):
    calls = []
    read_csv = pyarrow.csv.read_csv

    def record_call(*arguments):
        calls.append(arguments)
        return read_csv(*arguments)

    monkeypatch.setattr(pyarrow.csv, "read_csv", record_call)
    path = write_csv(tmp_path / "s1.csv", "emg,label,\n" + 30 * REGULAR_ROWS + last_line)
    np.testing.assert_equal(read_table(path, string_columns=[]).parse_numbers("emg")[-1], last_value)
    assert len(calls) == 1


@pytest.mark.parametrize("ending", ["\n", ""])
def test_unclosed_quote_is_rejected(tmp_path, ending):
    text = HEADER + 30 * REGULAR_ROWS + '0.5,rest,"blink\n' + REGULAR_ROWS.rstrip() + ending
    with pytest.raises(BlocknasError, match="quote before 'blink' is never closed"):
        read_table(write_csv(tmp_path / "s1.csv", text))


def test_line_break_in_last_cell_is_accepted(tmp_path):
    table = read_table(write_csv(tmp_path / "s1.csv", HEADER + REGULAR_ROWS + '0.5,rest,"first\nsecond\n"\n'))
    assert table.data["note"][-1].as_py() == "first\nsecond"


@pytest.mark.parametrize("last_line", [b"0.5,g\xeane,\n", b"# g\xeane\n", b"0.5,rest,\xc3"])
def test_invalid_utf8_below_first_lines_is_rejected(tmp_path, last_line):
    path = tmp_path / "s1.csv"
    path.write_bytes((HEADER + 500 * REGULAR_ROWS).encode() + last_line)
    with pytest.raises(BlocknasError, match="not UTF-8"):
        read_table(path)
