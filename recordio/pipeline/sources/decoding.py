"""Decodes the frames of a job, for the sources whose records are Examples."""

from recordio.errors import DataError
from recordio.features.columns.errors import RowError
from recordio.features.decoder import Decoder
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import SourceJob
from recordio.types import Bytes, Ints


def decode_frames(
    context: ExecutionContext, job: SourceJob, decoder: Decoder, data: Bytes, bounds: Ints
) -> Table:
    """Return the columns of the frames at `bounds` in `data`. An error names its record."""
    try:
        return Table(decoder.decode(data, bounds, job.create_decode_context(context)), len(job))
    except RowError as error:
        location = job.source.get_location(job.rows[error.row])
        raise DataError(error.message, *location, error.kind) from None
