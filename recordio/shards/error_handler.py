"""Implements the `on_error` option of readers."""

import logging

from recordio.arguments import validate_choice
from recordio.errors import DataError
from recordio.types import OnError

_MAX_WARNING_COUNT = 1000  # later errors are logged at the INFO level
_log = logging.getLogger("recordio")


class ErrorHandler:
    """Raises each data error or, with `on_error="skip"`, logs and counts it."""

    def __init__(self, on_error: OnError) -> None:
        validate_choice("on_error", on_error, "raise", "skip")
        self.skips_errors = on_error == "skip"
        self.skipped_count = 0

    def handle_error(self, error: DataError) -> None:
        if not self.skips_errors:
            raise error
        self.skipped_count += 1
        level = logging.WARNING if self.skipped_count <= _MAX_WARNING_COUNT else logging.INFO
        _log.log(level, "Skipped %s", error)
