"""The exceptions that recordio raises, grouped by cause: the call, the storage or the data."""

from __future__ import annotations

from typing import NamedTuple

from recordio.formatting import escape_unprintable
from recordio.redaction import redact_path, redact_text


class Error(Exception):
    """The base class of recordio's exceptions. Its message contains no URL credentials."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact_text(arg) if isinstance(arg, str) else arg for arg in arguments))


class UsageError(Error, ValueError):
    """The arguments of a call are invalid. The message starts with the function that was called."""

    function_name: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        if self.function_name is None or message.startswith(f"{self.function_name}()"):
            return message
        return f"{self.function_name}(): {message}"


class StorageError(Error, OSError):
    """A file can't be found, read or written. Its content may still be valid."""


class LengthError(UsageError, TypeError):
    """`len()` was called on an infinite dataset. It is a TypeError, as `list()` requires."""


class PositionError(UsageError, IndexError):
    """An index is out of the dataset's range."""


class Location(NamedTuple):
    """A location in a file. The fields have the same meaning as in `DataError`."""

    path: str
    record: int | None = None
    offset: int | None = None


class DataError(Error):
    """The data is corrupt, or does not match the requested features.

    `record` is the zero-based index of the record within the file at `path`, and `offset` is the
    byte offset of its frame in the uncompressed stream. Each is None if it does not apply.
    """

    def __init__(
        self,
        message: str,
        path: str | None = None,
        record: int | None = None,
        offset: int | None = None,
        kind: str = "payload",
    ) -> None:
        self.message = redact_text(message)
        self.path = redact_path(path) if isinstance(path, str) else path
        super().__init__(self.message, self.path, record, offset, kind)
        self.record = record
        self.offset = offset
        self.kind = kind

    def with_location(
        self, path: str, record: int | None = None, offset: int | None = None
    ) -> DataError:
        """Return a copy of this error with the specified location."""
        return DataError(self.message, path, record, offset, self.kind)

    def __str__(self) -> str:
        location = [] if self.path is None else [escape_unprintable(self.path)]
        if self.record is not None:
            location.append(f"record {self.record}")
        if self.offset is not None:
            location.append(f"offset {self.offset}")
        return f"{', '.join(location)}: {self.message}" if location else self.message
