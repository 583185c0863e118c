"""convert_images(append=True)."""

import json
import shutil

import pytest
from support.files import read_directory, write_file
from support.images import create_image, write_class_directories

from recordio import Dataset, UsageError, convert_images, count, validate
from recordio.imagesets.encoding.transcoder import ImageTranscoder

STORAGE_OPTIONS = [
    {},
    {"max_side": 20},
    {"raw": True},
    {"compression": "gzip"},
    {"layout": "imagenet"},
]
ENCODING_OPTIONS = [
    {},
    {"max_side": 20},
    {"size": 16, "raw": True},
    {"max_side": 20, "quality": 80},
]
CAT_ROW = {"file": "cat/0.jpg", "label": "cat"}


@pytest.fixture
def source(tmp_path):
    """Eight images."""
    return write_class_directories(tmp_path / "source", 0, "cat", "dog")


@pytest.fixture
def new_source(tmp_path):
    """Eight other images. Those in "cat" have the same file names as in `source`."""
    return write_class_directories(tmp_path / "new", 50, "ant", "cat")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def convert_without_recorded_options(source, output, **options):
    """Write a dataset whose manifest has no encoding options, as early versions did."""
    convert_images(source, output, **options)
    (manifest_path,) = output.glob(".*.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"notes": {}}))


@pytest.mark.parametrize("options", STORAGE_OPTIONS, ids=str)
def test_appended_images_are_stored_like_the_existing_ones(source, new_source, output, options):
    convert_images(source, output, **options)
    original_features = Dataset(output).features
    convert_images(new_source, output, append=True)
    assert len(Dataset(output)) == 16
    assert Dataset(output).features == original_features
    assert validate(output, deep=True)["ok"]


def test_existing_class_indices_stay_and_new_classes_follow(source, new_source, output):
    convert_images(source, output)
    convert_images(new_source, output, append=True)
    labels = {(record["filename"][:3], record["label"]) for record in Dataset(output)}
    assert labels == {(b"cat", 0), (b"dog", 1), (b"ant", 2)}


def test_existing_shards_are_renamed_and_not_rewritten(source, new_source, output):
    convert_images(source, output)
    inode = (output / "train.tfrecord-00000-of-00001").stat().st_ino
    convert_images(new_source, output, append=True)
    assert (output / "train.tfrecord-00000-of-00002").stat().st_ino == inode


def test_only_new_images_of_the_original_directory_are_encoded(source, output, monkeypatch):
    convert_images(source, output, max_side=20, fractions=(0.5, 0.5))
    new_image = create_image(99)
    write_file(source / "cat/new.jpg", new_image)
    encoded_images = set()
    transcode_file = ImageTranscoder.transcode_file

    def record_and_transcode(transcoder, data, *arguments, **options):
        encoded_images.add(data)
        return transcode_file(transcoder, data, *arguments, **options)

    monkeypatch.setattr(ImageTranscoder, "transcode_file", record_and_transcode)
    assert convert_images(source, output, append=True)["records"] == 1
    assert encoded_images == {new_image}


def test_append_without_new_images_changes_no_file(tmp_path, source, output):
    convert_images(source, output)
    original_files = read_directory(output)
    shutil.copytree(source, tmp_path / "moved/below")
    convert_images(tmp_path / "moved", output, append=True)
    assert read_directory(output) == original_files


def test_raw_images_of_another_size_can_be_read(tmp_path, source, output):
    convert_images(source, output, raw=True)
    write_file(tmp_path / "small/cat/x.jpg", create_image(9, (8, 6)))
    convert_images(tmp_path / "small", output, append=True)
    assert {record["image"].shape for record in Dataset(output)} == {(40, 56, 3), (8, 6, 3)}


def test_fractions_divide_only_the_new_images(source, new_source, output):
    convert_images(source, output)
    convert_images(new_source, output, append=True, fractions=(0.5, 0.5))
    assert [len(Dataset(output, split=name)) for name in ("train", "val")] == [12, 4]


def test_conflicting_encoding_option_raises(source, new_source, output):
    convert_images(source, output, max_side=20)
    with pytest.raises(UsageError, match="max_side=30.*max_side=20"):
        convert_images(new_source, output, append=True, max_side=30)


def test_changed_label_raises(source, output):
    convert_images(source, output)
    with pytest.raises(UsageError, match="cat/0.jpg .*cat.*dog"):
        convert_images(source, output, append=True, labels=[CAT_ROW | {"label": "dog"}])


def test_existing_image_in_another_split_raises(source, output):
    convert_images(source, output)
    with pytest.raises(UsageError, match="cat/0.jpg .*val.*train"):
        convert_images(source, output, append=True, labels={"val": [CAT_ROW]})


def test_additional_column_raises(source, new_source, output):
    convert_images(source, output)
    with pytest.raises(UsageError, match="age is absent in the dataset"):
        convert_images(new_source, output, append=True, labels=[CAT_ROW | {"age": 3}])


def test_existing_image_with_another_name_and_class_raises(tmp_path, source, output):
    convert_images(source, output)
    write_file(tmp_path / "copy/dog/9.jpg", (source / "cat/0.jpg").read_bytes())
    with pytest.raises(UsageError, match="dog/9.jpg .*cat.*dog"):
        convert_images(tmp_path / "copy", output, append=True)


def test_changed_column_value_raises(source, output):
    convert_images(source, output, labels=[CAT_ROW | {"age": 3}])
    with pytest.raises(UsageError, match="cat/0.jpg .*annotations"):
        convert_images(source, output, append=True, labels=[CAT_ROW | {"age": 4}])


def test_color_images_cannot_be_appended_to_raw_grayscale(tmp_path, new_source, output):
    write_file(tmp_path / "gray/cat/x.jpg", create_image(mode="L"))
    convert_images(tmp_path / "gray", output, raw=True)
    with pytest.raises(UsageError, match="grayscale.*color"):
        convert_images(new_source, output, append=True)


@pytest.mark.parametrize("options", ENCODING_OPTIONS, ids=str)
def test_append_uses_passed_options_if_manifest_has_no_encoding_options(source, output, options):
    convert_without_recorded_options(source, output, **options)
    write_file(source / "cat/new.jpg", create_image(99))
    assert convert_images(source, output, append=True, **options)["records"] == 1
    assert count(output) == 9


@pytest.mark.parametrize(
    "options", [{}, {"max_side": 20}, {"max_side": 30, "quality": 80}], ids=str
)
def test_missing_or_wrong_options_raise_if_manifest_has_no_encoding_options(
    source, output, options
):
    convert_without_recorded_options(source, output, max_side=20, quality=80)
    original_files = read_directory(output)
    write_file(source / "cat/new.jpg", create_image(99))
    with pytest.raises(UsageError, match="cat/0.jpg.*size=, max_side= and quality="):
        convert_images(source, output, append=True, **options)
    assert read_directory(output) == original_files


def test_colliding_names_must_be_renamed_if_manifest_has_no_encoding_options(
    source, new_source, output
):
    convert_without_recorded_options(source, output, max_side=20)
    with pytest.raises(UsageError, match="cat/0.jpg.*rename"):
        convert_images(new_source, output, append=True, max_side=20)
    for path in list(new_source.glob("cat/*")):
        path.rename(path.with_name(f"new-{path.name}"))
    assert convert_images(new_source, output, append=True, max_side=20)["records"] == 8


def test_passed_options_are_recorded_for_later_appends(source, output):
    convert_without_recorded_options(source, output, max_side=20)
    write_file(source / "cat/new.jpg", create_image(99))
    convert_images(source, output, append=True, max_side=20)
    assert convert_images(source, output, append=True)["records"] == 0


def test_append_without_options_does_not_record_the_defaults(tmp_path, source, output):
    convert_without_recorded_options(source, output, max_side=20)
    convert_images(write_class_directories(tmp_path / "ants", 50, "ant"), output, append=True)
    with pytest.raises(UsageError, match="max_side="):
        convert_images(source, output, append=True)


def test_images_of_a_split_with_other_encoding_options_are_not_duplicated(tmp_path, source, output):
    convert_images(source, output)
    val_source = write_class_directories(tmp_path / "val2017", 50, "cat")
    convert_images(val_source, output, fractions={"val": 1}, max_side=20)
    assert convert_images(val_source, output, append=True, fractions={"val": 1})["records"] == 0
    assert count(output) == 12
