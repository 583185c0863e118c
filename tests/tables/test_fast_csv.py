"""Tests that the fast CSV path has the same results as the general parser."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import write_file

from recordio import import_table, read_records

CELLS = st.sampled_from(
    ["1", "2.5", "", " ", "x", "é y", '"a, b"', '""', '"c""d"', ' "e"', '"f\ng"', "h"]
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 30), CELLS, CELLS), max_size=3),
    st.sampled_from(["\n", "\r\n"]),
)
def test_fast_path_matches_general_parser(tmp_path_factory, irregular_rows, line_terminator):
    lines = ["h,other", *(f'w{index},"v, {index}"' for index in range(40))]
    for index, *cells in irregular_rows:
        lines[index + 10] = ",".join(cells)
    directory = tmp_path_factory.mktemp("fast_csv")
    path = write_file(directory / "t.csv", line_terminator.join(lines))
    import_table(path, directory / "fast")
    with mock.patch("recordio.tables.arrow_readers.iter_simple_blocks", return_value=()):
        import_table(path, directory / "general")
    assert list(read_records(f"{directory}/fast*")) == list(read_records(f"{directory}/general*"))
