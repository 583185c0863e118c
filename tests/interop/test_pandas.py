"""Writing pandas data frames."""

import pandas

from recordio import Dataset, Writer


def test_data_frame_with_nullable_column_round_trips(tmp_path):
    columns = {"a": pandas.array([1, None], "Int64"), "b": ["x", "y"], "c": [0.1, 0.2]}
    with Writer(tmp_path / "x") as writer:
        writer.write_batch(pandas.DataFrame(columns))
    batch = Dataset(tmp_path / "x")[:]
    assert batch["a"].tolist() == [[1], []]
    assert batch["b"] == [b"x", b"y"]
    assert batch["c"].tolist() == [0.1, 0.2]
