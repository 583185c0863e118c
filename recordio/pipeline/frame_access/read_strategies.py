"""The three ways to read the frames of a shard. `Locator` chooses one for each shard."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from recordio.kernels.records.frame_reading import RECORD, FrameTable
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.frame_access.frame_buffer import FrameBuffer
from recordio.pipeline.frame_access.shard_catalog import ShardCatalog
from recordio.pipeline.frame_access.streams import StreamReader
from recordio.shards.shard import Shard
from recordio.types import Ints


@dataclass
class ReadStrategy(ABC):
    """How one shard is read. If it has an index, that provides each frame's offset and length."""

    index_entries: Ints | None = None  # None unless the index is in memory
    is_final: bool = True  # if False, a strategy is chosen again in the next planning round

    @abstractmethod
    def fetch_frames(self, context: ExecutionContext, frames: FrameTable) -> None:
        """Make `frames` readable. They belong to this shard, and are in ascending order."""


@dataclass(kw_only=True)
class FileStrategy(ReadStrategy):
    """Worker threads read directly from an uncompressed local file, or from a cached copy."""

    path_offset: int  # in `ShardCatalog.paths`

    def fetch_frames(self, context: ExecutionContext, frames: FrameTable) -> None:
        """Do nothing, since the file is read when the job executes."""


@dataclass(kw_only=True)
class RangeStrategy(ReadStrategy):
    """The required byte ranges of an uncompressed, indexed remote file are downloaded."""

    shard: Shard
    frame_buffer: FrameBuffer

    def fetch_frames(self, context: ExecutionContext, frames: FrameTable) -> None:
        self.frame_buffer.request_ranges(context, self.shard, frames)


@dataclass(kw_only=True)
class StreamStrategy(ReadStrategy):
    """A compressed file, or a remote one that has no index yet, is read sequentially."""

    shard_index: int
    catalog: ShardCatalog
    stream_reader: StreamReader

    def fetch_frames(self, context: ExecutionContext, frames: FrameTable) -> None:
        shard_index = self.shard_index
        self.stream_reader.fetch_frames(context, shard_index, frames)
        if shard_index in self.catalog.indexes and not self.catalog.shards[shard_index].compression:
            # Switch to range requests once the blocks from the counting scan are consumed.
            next_record = frames[-1, RECORD] + 1
            self.is_final = self.stream_reader.has_scanned_blocks(shard_index, next_record)
