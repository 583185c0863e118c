"""Adds captions from text files that have the same stem as their images."""

from collections.abc import Mapping

from recordio.features.specs.lists import Fixed
from recordio.imagesets.core.image_set import ImageProblem, ImageSet
from recordio.tables.table_file import TableFile


def add_captions(images: ImageSet, caption_files: Mapping[str, TableFile]) -> None:
    """Add a `caption` column from `caption_files`, which is keyed by image name.

    An image without a caption file is a problem, because a model would train on an empty caption.
    """
    captioned_files = []
    for file in images.files:
        if caption_file := caption_files.get(file.name):
            caption = "\n".join(line.rstrip("\r\n") for line in caption_file.iter_lines()).strip()
            captioned_files.append(file._replace(fields=file.fields | {"caption": caption}))
        else:
            images.problems.append(ImageProblem(file.name, "has no .txt file with its caption."))
    images.files = captioned_files
    images.columns["caption"] = Fixed("bytes")
    images.detected_format["captions"] = ".txt files"
