"""Identifies file formats from their first bytes."""

import re

_IMAGE_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0...\0.\0\0\0",
    "WebP": rb"RIFF....WEBP",
    "TIFF": rb"II\*\0|MM\0\*",
}
_IMAGE_PATTERN = re.compile(
    b"|".join(
        b"(?P<%s>%s)" % (name.encode(), signature) for name, signature in _IMAGE_SIGNATURES.items()
    ),
    re.DOTALL,
)
PLAIN_TEXT_DESCRIPTION = "plain text"

# Each value completes the sentence "It looks like ...", and gives the remedy.
_FAILED_DOWNLOAD_DESCRIPTIONS = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)": "an HTML page. Download it again",
    rb"\s*<\?xml": "an XML document, perhaps a server's error response. Download it again",
}
_FOREIGN_FORMAT_DESCRIPTIONS = _FAILED_DOWNLOAD_DESCRIPTIONS | {
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Extract it first",
    rb"\x0a\x23\xd7\xce": "an MXNet RecordIO (.rec) file, which is a different format",
    rb".{257}ustar": "a tar archive. Extract it first",
    rb"PAR1": "a Parquet file. Convert it with `recordio import`",
    rb"\x93NUMPY": "a NumPy file. Read it with Dataset.from_npy",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": (
        "an ArrayRecord (Riegeli) file, which is a different format. Read it with array_record, or "
        "have TFDS prepare the data with file_format='tfrecord'"
    ),
    rb"\x1f\x8b\x08[\0-\x1f]....[\0\2\4][\0-\x0d\xff]": (
        "gzip that was compressed again, as by `gsutil cp -Z`. Decompress it once"
    ),
    rb"\x04\x22\x4d\x18": "an LZ4 frame file. Decompress it first, with `lz4 -d`",
    rb"\xff\x06\0\0sNaPpY": "a file in Snappy's framing format (.sz). Decompress it first",
    rb"\x82SNAPPY\0": "a snappy-java stream. Decompress it first",
    rb"\x89LZO\0": "an LZO file. Decompress it first, with `lzop -d`",
    rb"\xfd7zXZ": "an xz file. Decompress it first",
    rb"0 \d+\s[\d\s]*\Z": "a text index for DALI. Exclude it from the input",
    rb"[\t\r\n -~]{12,}\Z": PLAIN_TEXT_DESCRIPTION,
}


def detect_image_format(data: bytes) -> str | None:
    """Return the name of the image format that `data` starts with, such as "JPEG", or None."""
    match = _IMAGE_PATTERN.match(data)
    return match.lastgroup if match else None


def detect_foreign_format(prefix: bytes) -> str | None:
    """Describe the format of a file that is not a shard, with a remedy. Return None if unknown."""
    if image_format := detect_image_format(prefix):
        return f"a {image_format} image. Create shards from images with `recordio convert`"
    for signature, description in _FOREIGN_FORMAT_DESCRIPTIONS.items():
        if re.match(signature, prefix, re.DOTALL):
            return description
    return None


def is_failed_download(prefix: bytes) -> bool:
    """Return whether `prefix` starts a Git LFS pointer or a server's error page."""
    return any(
        re.match(signature, prefix, re.DOTALL) for signature in _FAILED_DOWNLOAD_DESCRIPTIONS
    )
