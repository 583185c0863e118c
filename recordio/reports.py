"""The types of the reports that commands return, and print with `--json`.

Each report is an ordinary dict. Its keys are public, and docs/reports.md describes them.
"""

from typing import NotRequired, TypedDict


class Problem(TypedDict):
    """One error in the data, with the attributes of a `DataError`."""

    file: str | None
    record: int | None
    offset: int | None
    kind: str
    message: str


class RecordLocation(TypedDict):
    """A file, and the index of a record within it."""

    file: str
    record: int


class Duplicate(RecordLocation):
    """A record that is identical to the one at `same_as`."""

    same_as: RecordLocation


class Duplicates(TypedDict):
    """The number of duplicate records, and the first few of them."""

    count: int
    examples: list[Duplicate]


class OtherFile(TypedDict):
    """A file that was ignored because it is not a shard."""

    file: str
    what: str  # a description of its format


class ValidationReport(TypedDict):
    """The result of `validate`."""

    ok: bool
    records: int
    files: int
    problems: list[Problem]
    problem_counts: dict[str, int]
    passed_over: list[OtherFile]
    # Present only with `deep=True`:
    not_finite: NotRequired[dict[str, int]]
    duplicates: NotRequired[Duplicates]
    shared_between_splits: NotRequired[Duplicates]


class ShardReport(TypedDict):
    """The statistics of one shard."""

    file: str
    split: str | None
    compression: str | None
    records: int
    bytes: int
    record_bytes: list[int]


class KeyReport(TypedDict):
    """The statistics of one feature key."""

    kind: str
    feature_list: bool
    records: int
    other_kinds: dict[str, int]
    lengths: list[int]
    values: int
    histogram: list[int]
    # Present only for numbers:
    range: NotRequired[list[float]]
    not_finite: NotRequired[int]
    # Present only for bytes:
    sizes: NotRequired[list[int]]
    looks_like: NotRequired[list[str]]
    examples: NotRequired[list[str]]


class ClassReport(TypedDict):
    """The class distribution of the label key."""

    key: str
    counts: dict[str, int]
    sorted_by_label: bool


class InspectionReport(TypedDict):
    """The result of `inspect`."""

    records: int
    bytes: int
    payloads: dict[str, int]
    shards: list[ShardReport]
    keys: dict[str, KeyReport]
    keys_complete: bool
    classes: ClassReport | None
    features: str | None
    problems: list[Problem]
    problem_counts: dict[str, int]


# The values of one feature, under the name of their list type. None if the feature has no type.
ShownFeature = dict[str, list[int | float | str]] | None


class ShownRecord(RecordLocation):
    """One record in the result of `head`."""

    offset: int
    features: NotRequired[dict[str, ShownFeature]]
    feature_lists: NotRequired[dict[str, list[ShownFeature]]]
    base64: NotRequired[str]


class WriteReport(TypedDict):
    """The result of a command that writes files."""

    records: int
    files: list[str]
    duplicates: NotRequired[int]  # the number of records that `dedupe` dropped


class IndexReport(WriteReport):
    """The result of `index`."""

    shards: int
    cached: int


class SkippedRange(Problem):
    """The bytes from `offset` up to `end`, which `repair` could not recover."""

    end: int


class RepairReport(WriteReport):
    """The result of `repair`."""

    lost: list[SkippedRange]
    losses: int
    lost_bytes: int
    missing: list[str]


class ExtractionReport(TypedDict):
    """The result of `extract`."""

    images: int
    records: int
    records_without_image: int


class ImportReport(WriteReport):
    """The result of `import_table`."""

    columns: dict[str, str]  # the Arrow type of each column
    notes: list[str]


class SplitReport(TypedDict):
    """The record, shard and class counts of one converted split."""

    records: int
    shards: int
    classes: dict[str, int]


class SkippedImage(TypedDict):
    """An image that was skipped or had a box dropped, and the reason."""

    file: str
    message: str


class DetectedFormat(TypedDict, total=False):
    """How `convert_images` interpreted its input."""

    format: str
    files: list[str]
    separator: str
    image_column: str
    label_columns: list[str]
    label_separator: str
    labels: str  # the type of each image's label
    boxes: str
    masks: str
    captions: str
    splits: str  # the source of the split names
    unlabelled: int
    unlisted: int  # the number of images in the directory that the label files do not mention


class ConversionReport(TypedDict):
    """The result of `convert_images`."""

    records: int
    splits: dict[str, SplitReport]
    class_names: list[str] | None
    bytes_in: int
    bytes_out: int
    changed: dict[str, int]
    skipped: list[SkippedImage]
    dropped_boxes: list[SkippedImage]
    reused_shards: int
    reading: DetectedFormat
    columns: dict[str, str]  # the spec of each column
    kept_records: NotRequired[int]  # with `append`: the number of records that already existed
    rows: NotRequired[list[dict[str, str]]]  # with `dry_run`: the first rows of each split
    notes: list[str]
