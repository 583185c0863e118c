"""extract(): the paths of the image files that it writes."""

import pytest
from support.files import read_directory, write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example

import recordio
from recordio import UsageError

UNSAFE_FILE_NAMES = [
    b"../../up.jpg",
    b"/etc/abs.jpg",
    b"..\\..\\win.jpg",
    b"same.jpg",
    b"SAME.jpg",
    b"same.jpg",
    b"same-2.jpg",
    b"..",
    b"a\0b\x1b",
    b"x" * 999,
]
UNSAFE_LABELS = [b"..", b"a/../../b"]


def test_unsafe_names_become_unique_paths_inside_the_output_directory(tmp_path):
    images = [create_image(seed) for seed in range(len(UNSAFE_FILE_NAMES))]
    payloads = [
        serialize_example(image=images[index], filename=name, label=UNSAFE_LABELS[index % 2])
        for index, name in enumerate(UNSAFE_FILE_NAMES)
    ]
    recordio.extract(write_file(tmp_path / "x", encode_frames(payloads)), tmp_path / "deep/out")

    extracted_files = read_directory(tmp_path / "deep/out")
    assert sorted(extracted_files.values()) == sorted(images)
    assert len({path.lower() for path in extracted_files}) == len(images)
    assert len(read_directory(tmp_path)) == len(images) + 1  # only the source is outside


def test_non_empty_output_directory_requires_overwrite(tmp_path):
    payload = serialize_example(image=create_image(), filename=b"a.jpg", label=b"cat")
    source = write_file(tmp_path / "x", encode_frames([payload]))
    recordio.extract(source, tmp_path / "deep/out")
    with pytest.raises(UsageError, match=r"^extract\(\): .*cat.*overwrite=True"):
        recordio.extract(source, tmp_path / "deep/out")
