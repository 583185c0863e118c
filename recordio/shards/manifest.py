"""The manifest: a hidden JSON file with the counts, checksums and specs of a set of shards.

The field names of `Manifest` and `ManifestEntry` are the JSON keys, so they must not be renamed.
"""

import json
from dataclasses import asdict, dataclass, field

from recordio.errors import DataError
from recordio.format.decompression import COMPRESSION_NAMES
from recordio.formatting import escape_unprintable
from recordio.kernels.records.framing import FRAME_OVERHEAD
from recordio.storage.json_files import read_json
from recordio.storage.paths import redact_url
from recordio.storage.store import FileInfo, Store
from recordio.types import Json

RECORD_COUNT_LIMIT = 1 << 40  # for one shard, exclusive
_INTEGER_LIMIT = 1 << 48
_FORMAT_NAME = "recordio-manifest"
_FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class ManifestEntry:
    """The description of one shard. An entry from TFDS metadata has only `name` and `records`."""

    name: str
    records: int  # the record count
    size: int | None = None  # of the file, in bytes
    compression: str | None = None
    checksum: int | None = None  # the CRC32C of the stored CRCs of all payloads
    first: int | None = None  # the stored CRC of the first payload


@dataclass
class Manifest:
    """The description of a set at the time when it was written."""

    shards: list[ManifestEntry]
    features: dict[str, Json] | None = None  # serialized specs
    class_names: list[str] | None = None
    notes: dict[str, Json] = field(default_factory=dict)  # additional metadata from the writer

    def to_bytes(self) -> bytes:
        content = {"format": _FORMAT_NAME, "version": _FORMAT_VERSION, **asdict(self)}
        return json.dumps(content, indent=1, sort_keys=True).encode() + b"\n"


def read_manifest(store: Store, file_info: FileInfo) -> Manifest:
    """Read and validate a manifest. If it is invalid, raise a `DataError` of kind "manifest"."""
    path = redact_url(file_info.path)
    try:
        content = read_json(store, file_info)
        _check_field("format", content["format"] == _FORMAT_NAME)
        version = content["version"]
        _check_field("version", _is_unsigned_integer(version) and version > 0)
        if version > _FORMAT_VERSION:
            message = f"This manifest has version {version}. Upgrade recordio to read it."
            raise DataError(message, path, kind="manifest")
        _check_field("shards", isinstance(content["shards"], list))
        entries = [ManifestEntry(**fields) for fields in content["shards"]]
        manifest = Manifest(entries, content["features"], content["class_names"], content["notes"])
        _validate_manifest(manifest)
    except (ValueError, KeyError, TypeError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        message = (
            f"The manifest is corrupt ({escape_unprintable(reason)}). Restore it, or delete it: "
            "the shards are readable without it."
        )
        raise DataError(message, path, kind="manifest") from None
    return manifest


def _check_field(field_name: str, is_valid: bool) -> None:
    if not is_valid:
        raise ValueError(f"the value of {field_name!r} is invalid")


def _is_unsigned_integer(value: object) -> bool:
    return type(value) is int and 0 <= value < _INTEGER_LIMIT


def _validate_manifest(manifest: Manifest) -> None:
    _check_field("notes", isinstance(manifest.notes, dict))
    _check_field("features", isinstance(manifest.features, dict | None))
    _check_field("class_names", isinstance(manifest.class_names, list | None))
    _check_field("class_names", all(isinstance(name, str) for name in manifest.class_names or ()))
    for entry in manifest.shards:
        _validate_entry(entry)
    _check_field("shards", len({entry.name for entry in manifest.shards}) == len(manifest.shards))


def _validate_entry(entry: ManifestEntry) -> None:
    _check_field("name", isinstance(entry.name, str))
    _check_field("records", _is_unsigned_integer(entry.records))
    _check_field("records", entry.records < RECORD_COUNT_LIMIT)
    _check_field("size", _is_unsigned_integer(entry.size))
    _check_field("checksum", _is_unsigned_integer(entry.checksum))
    _check_field("first", entry.first is None or _is_unsigned_integer(entry.first))
    _check_field("compression", entry.compression is None or entry.compression in COMPRESSION_NAMES)
    if not entry.compression:
        _check_field("records", entry.records * FRAME_OVERHEAD <= (entry.size or 0))
    _check_field("records", (entry.records > 0) == (entry.first is not None))
