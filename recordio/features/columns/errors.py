"""The exception for an invalid row of a batch."""


class RowError(Exception):
    """Row `row` of a batch is invalid.

    The caller that knows the row's file and record converts it to a `DataError` of the same `kind`.
    """

    def __init__(self, row: int, message: str, kind: str = "payload") -> None:
        super().__init__(message)
        self.row = row
        self.message = message
        self.kind = kind
