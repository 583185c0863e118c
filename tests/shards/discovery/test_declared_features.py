"""The class names of combined shards and datasets."""

import pytest
from support.files import create_symlink
from support.shards import write_records

import recordio
from recordio import DataError, Dataset, Fixed, Writer


def write_labeled_file(path, class_names):
    return write_records(path, [{"label": 0, "name": "x"}], class_names=class_names)


@pytest.fixture
def conflicting_directory(tmp_path):
    """A directory whose files `a` and `b` assign different labels to the class "dog"."""
    write_labeled_file(tmp_path / "input/a", ["cat", "dog"])
    write_labeled_file(tmp_path / "input/b", ["dog", "fox"])
    return tmp_path / "input"


@pytest.mark.parametrize(
    "combine_files",
    [
        lambda directory: Dataset([directory / "a", directory / "b"]),
        lambda directory: Dataset(directory, {"label": Fixed("int64")}),
        lambda directory: Dataset.mix(
            [Dataset(directory / "a").repeat(), Dataset(directory / "b")]
        ),
        lambda directory: recordio.reshard(directory, directory.parent / "output"),
        lambda directory: recordio.extract(directory, directory.parent / "output"),
        lambda directory: Writer(directory / "a", append=True, class_names=["dog", "fox"]),
    ],
)
def test_conflicting_class_names_raise(conflicting_directory, combine_files):
    with pytest.raises(DataError, match=r"\[cat, dog\].*\[dog, fox\]"):
        combine_files(conflicting_directory)


def test_validate_reports_conflicting_class_names(conflicting_directory):
    assert recordio.validate(conflicting_directory)["problem_counts"] == {"classes": 1}


def test_conflict_is_ignored_if_no_label_is_read(conflicting_directory):
    assert recordio.count(conflicting_directory) == 2
    assert len(Dataset(conflicting_directory, {"name": Fixed("bytes")})) == 2


def test_mix_accepts_renumbered_labels_with_explicit_class_names(conflicting_directory):
    first = Dataset(conflicting_directory / "a")
    second = Dataset(conflicting_directory / "b")
    renumbered = second.map(lambda record: record | {"label": record["label"] + 1})
    mixed = Dataset.mix([first, renumbered], class_names=["cat", "dog", "fox"])
    assert mixed.batch(2).class_names == ["cat", "dog", "fox"]


def test_longer_class_list_is_used_if_it_extends_the_other(tmp_path):
    first_path = write_labeled_file(tmp_path / "input/a", ["cat", "dog"])
    second_path = write_labeled_file(tmp_path / "input/b", ["cat", "dog", "fox"])
    recordio.reshard(tmp_path / "input", tmp_path / "output/x")
    for dataset in (
        Dataset([first_path, second_path]),
        Dataset.mix([Dataset(first_path), Dataset(second_path)]),
        Dataset(tmp_path / "output"),
    ):
        assert dataset.class_names == ["cat", "dog", "fox"]
    assert recordio.validate(tmp_path / "input")["ok"]


def test_symlink_has_class_names_of_target(tmp_path, conflicting_directory):
    (tmp_path / "links").mkdir()
    for name in ("a", "b"):
        create_symlink(tmp_path / "links" / name, conflicting_directory / name)
    assert Dataset(tmp_path / "links/a*").class_names == ["cat", "dog"]
    with pytest.raises(DataError, match="fox"):
        Dataset(tmp_path / "links")
