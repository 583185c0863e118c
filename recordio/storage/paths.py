"""String operations on local paths and URLs. The separator is always "/", on Windows too."""

import functools
import hashlib
import os
import posixpath
import re
import unicodedata

from recordio.redaction import redact_path
from recordio.system import normalize_separators

_URL_PATTERN = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_SCHEME_ALIASES = {"s3a": "s3", "gcs": "gs", "local": "file"}
# The directories for incomplete output of Hadoop, Spark, Beam and TFDS, and lost+found.
_TEMPORARY_DIRECTORY_PATTERN = re.compile(
    r"_te?mp.*|_staging.*|beam-temp-.*|incomplete\..*|.*\.incomplete\w*|lost\+found"
)


def is_url(path: str) -> bool:
    return bool(_URL_PATTERN.match(path))


def is_http_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_glob(path: str) -> bool:
    """Return whether `path` has a wildcard outside a URL's credentials and query."""
    return bool(re.search(r"[*?[]", redact_url(path)))


def is_temporary_directory(directory_name: str) -> bool:
    return bool(_TEMPORARY_DIRECTORY_PATTERN.fullmatch(directory_name))


def redact_url(path: str) -> str:
    """Return `path` without a URL's password or signature. A local path is unchanged."""
    return redact_path(path)


def normalize_url(path: str) -> str:
    """Lowercase the scheme and resolve its aliases. A URL of a local file becomes its path."""
    if not is_url(path):
        return path
    scheme, _, location = path.partition("://")
    scheme = _SCHEME_ALIASES.get(scheme.lower(), scheme.lower())
    if scheme == "file":
        return re.sub(r"^localhost(?=/)", "", location)
    return f"{scheme}://{location}"


def casefold_name(name: str) -> str:
    """Return a key that is equal for file names that collide on Windows or macOS."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(path: str) -> tuple[str, str]:
    """Return the directory and the file name of `path`, without an HTTP query."""
    if not is_url(path):
        return os.path.split(path)
    return posixpath.split(path.partition("?")[0] if is_http_url(path) else path)


def join_path(directory: str, name: str) -> str:
    has_drive = name[1:3] == ":/" and os.path.isabs(name) and not is_url(directory)
    return name if has_drive else posixpath.join(directory, name)


def to_absolute_path(path: str) -> str:
    return normalize_separators(os.path.abspath(path))


def to_relative_path(path: str, start: str) -> str:
    """Return the local `path` relative to `start`, or absolute if it is on another drive."""
    try:
        return normalize_separators(os.path.relpath(path, start))
    except ValueError:
        return to_absolute_path(path)


@functools.lru_cache(maxsize=64)  # one commit requests the same few names many times
def get_hidden_name(set_name: str, extension: str) -> str:
    """Return the name of a hidden file of `set_name`, which no glob for its shards matches.

    The name is part of the on-disk format.
    """
    slug = re.sub(r"[^A-Za-z0-9]+", "-", set_name).strip("-")[:60]
    digest = hashlib.sha256(os.fsencode(set_name)).hexdigest()[:8]
    return f".recordio-{slug}-{digest}.{extension}"
