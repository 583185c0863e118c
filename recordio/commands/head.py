"""Returns the first records in a lossless JSON representation."""

import base64
import itertools
from collections.abc import Iterator

import numpy as np

from recordio.arguments import public_api, validate_integer
from recordio.errors import DataError
from recordio.format.example_decoder import FeatureValues, decode_sequence_example
from recordio.format.scanner import FrameBlock
from recordio.reports import ShownFeature, ShownRecord
from recordio.shards.discovery.shard_search import open_shards
from recordio.types import Paths, StorageOptions


@public_api
def head(
    source: Paths,
    count: int = 5,
    *,
    split: str | None = None,
    storage_options: StorageOptions = None,
) -> Iterator[ShownRecord]:
    """Yield a dict for each of the first `count` records, which converts to JSON without loss.

    Each has "file", "record", "offset", "features" and, for a SequenceExample, "feature_lists". A
    feature is None, or one of {"int64": [...]}, {"float32": [...]}, {"text": [...]} and
    {"base64": [...]}. Non-finite floats are "nan", "inf" and "-inf". A record that is not an
    Example has its whole payload under "base64".
    """
    shard_set = open_shards(
        source,
        split,
        allow_partial=True,
        storage_options=storage_options,
        allow_multiple_splits=True,
    )
    records = (
        _describe_record(shard.path, block, row)
        for shard in shard_set.shards
        for block in shard.iter_blocks()
        for row in range(len(block))
    )
    return itertools.islice(records, validate_integer("count", count))


def _describe_record(path: str, block: FrameBlock, row: int) -> ShownRecord:
    record = ShownRecord(
        file=path, record=block.first_record + row, offset=block.get_frame_offset(row)
    )
    payload = next(block.slice_frames(row, row + 1).iter_payloads())
    try:
        features, feature_lists = decode_sequence_example(payload)
    except DataError:
        record["base64"] = base64.b64encode(payload).decode()
        return record
    record["features"] = {key: _convert_to_json(features[key]) for key in sorted(features)}
    if feature_lists:
        record["feature_lists"] = {
            key: [_convert_to_json(step) for step in feature_lists[key]]
            for key in sorted(feature_lists)
        }
    return record


def _convert_to_json(values: FeatureValues) -> ShownFeature:
    if values is None:
        return None
    if isinstance(values, list):
        try:
            return {"text": [value.decode() for value in values]}
        except UnicodeDecodeError:
            return {"base64": [base64.b64encode(value).decode() for value in values]}
    if values.dtype == np.int64:
        return {"int64": values.tolist()}
    # str() produces the shortest decimal that converts back to the same float32.
    return {
        "float32": [float(str(value)) if np.isfinite(value) else str(value) for value in values]
    }
