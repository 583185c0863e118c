"""Opens, decompresses and decodes a local or remote table file."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, cast

from recordio.errors import DataError
from recordio.storage.paths import redact_url
from recordio.storage.store import FileInfo, Store

_BUFFER_SIZE = 1 << 20


def open_text(file: BinaryIO, errors: str = "strict") -> io.TextIOWrapper:
    """Return a text stream over the seekable `file`, without translating line terminators.

    The first bytes select UTF-8 or UTF-16 (which Excel writes). A byte order mark is dropped.
    """
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors, newline="")


class TableFile(NamedTuple):
    """A file that can be read repeatedly. It is decompressed if its name ends in `.gz`."""

    store: Store
    file_info: FileInfo

    @property
    def display_path(self) -> str:
        """The path without URL credentials, for messages and reports."""
        return redact_url(self.file_info.path)

    def has_extension(self, *extensions: str) -> bool:
        """Return whether the name ends in one of `extensions`, ignoring case and a final `.gz`."""
        return self.file_info.name.lower().removesuffix(".gz").endswith(extensions)

    def open(self) -> BinaryIO:
        """Return a seekable binary stream of the decompressed content."""
        file = io.BufferedReader(self.store.open_range_reader(self.file_info), _BUFFER_SIZE)
        is_compressed = self.file_info.name.lower().endswith(".gz")
        return cast(BinaryIO, gzip.open(file) if is_compressed else file)

    def iter_lines(self) -> Iterator[str]:
        """Yield the decoded lines, including their terminators."""
        try:
            with open_text(self.open()) as text:
                yield from text
        except UnicodeError:
            message = f"Line {self._find_undecodable_line()} isn't UTF-8. Save the file as UTF-8."
            raise DataError(message, self.display_path, kind="table") from None
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            message = f"The file can't be decompressed: {error}."
            raise DataError(message, self.display_path, kind="table") from None

    def read_text(self) -> str:
        return "".join(self.iter_lines())

    def _find_undecodable_line(self) -> int:
        """Return the number of the first invalid line, which a decoding error does not include."""
        with open_text(self.open(), errors="replace") as text:
            return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
