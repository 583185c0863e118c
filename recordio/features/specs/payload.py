"""The spec for a record's entire payload, in any format."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import BytesColumn, Column
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import compute_offsets
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.features.specs.base import DecodeContext, Spec
from recordio.kernels.packing import copy_spans
from recordio.kernels.records.framing import FOOTER_SIZE, HEADER_SIZE
from recordio.kernels.records.protobuf_wire import BYTES
from recordio.types import Bytes, Element, Ints


@dataclass(frozen=True, repr=False)
class Payload(Spec):
    """Each record's bytes, which need not be an Example. A batch is a `BytesColumn`.

    If `message` is a protobuf message class, each record is parsed, and a batch is an array of
    messages.
    """

    message: Any = None

    def _validate_arguments(self) -> None:
        if self.key is not None:
            raise UsageError(
                f"key must be None, because the entire record is read; got {self.key!r}."
            )
        is_message_class = isinstance(self.message, type) and hasattr(self.message, "FromString")
        if self.message is not None and not is_message_class:
            raise UsageError(f"message must be a protobuf message class; got {self.message!r:.60}.")

    def __repr__(self) -> str:
        return f"Payload({self.message.DESCRIPTOR.full_name if self.message else ''})"

    @property
    def layout(self) -> Layout:
        return Layout(BYTES, 1)

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        if self.message is None:
            return parsed.values  # type: ignore[no-any-return]
        from google.protobuf.message import DecodeError

        messages = np.empty(row_count, object)
        for row, payload in enumerate(parsed.values):
            try:
                messages[row] = self.message.FromString(payload)
            except (DecodeError, UnicodeDecodeError):
                raise RowError(
                    row, f"is not a valid {self.message.DESCRIPTOR.full_name}."
                ) from None
        return messages

    def prepare_value(self, value: Element) -> bytes:
        if hasattr(value, "SerializeToString"):
            return bytes(value.SerializeToString(deterministic=True))
        if not isinstance(value, bytes | bytearray | memoryview):
            raise UsageError(
                f"A payload must be bytes or a protobuf message; got a {type(value).__name__}."
            )
        return bytes(value)


def extract_payloads(data: Bytes, bounds: Ints) -> ParsedColumn:
    """Return a column with a copy of each frame's payload."""
    sizes = np.diff(bounds) - HEADER_SIZE - FOOTER_SIZE
    offsets = compute_offsets(sizes)
    payloads = np.empty(offsets[-1], np.uint8)
    copy_spans(data, bounds[:-1] + HEADER_SIZE, sizes, payloads, offsets)
    return ParsedColumn(BytesColumn(payloads, offsets))
