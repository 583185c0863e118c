"""Finds the column of a label table that contains the image paths, and any columns of masks."""

import re
from collections.abc import Callable

from recordio.errors import UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imagesets.core.name_patterns import is_mask_directory, is_mask_path
from recordio.imagesets.core.options import LabelOptions
from recordio.imagesets.files.directory_index import IMAGE_NAME_PATTERN
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.imagesets.label_tables.label_table import SAMPLE_ROW_COUNT, LabelTable

_IMAGE_HEADER = re.compile(
    r"(?i)\W*([a-z]+[ _-])?(image|img|file|photo|picture|path|fname)s?"
    r"([ _-]?(file|name|path|id|index))*"
)
_ID_HEADER = re.compile(r"(?i)\W*([a-z]+[ _-])?(id|name|uid|guid|key)s?([ _-][a-z]+)?")
_MASK_HEADER = re.compile(r"(?i).*(mask|segm|trimap|ground.?truth).*")


def get_image_predicates(matcher: ImageMatcher) -> list[Callable[[str], object]]:
    """Return tests of whether a cell refers to an image, most reliable and cheapest first."""
    return [matcher.find_exact_match, matcher.find_candidates, IMAGE_NAME_PATTERN.fullmatch]


def is_image_header(cell: str) -> bool:
    """Return whether `cell` is a typical name for a column of image paths or IDs."""
    return bool(_IMAGE_HEADER.fullmatch(cell) or _ID_HEADER.fullmatch(cell))


def is_mask_column(table: LabelTable, name: str) -> bool:
    if _MASK_HEADER.fullmatch(name) or is_mask_directory(name):
        return True
    return all(map(is_mask_path, filter(None, table.columns[name][:SAMPLE_ROW_COUNT])))


def select_image_column(table: LabelTable, matcher: ImageMatcher, options: LabelOptions) -> None:
    """Set `table.image_column` and `table.extra_image_columns`."""
    samples = {name: set(cells[:SAMPLE_ROW_COUNT]) - {""} for name, cells in table.columns.items()}
    match_counts = _count_image_matches(samples, matcher)
    path_columns = [  # those with image extensions, unlike columns of IDs
        name for name in match_counts if any(map(IMAGE_NAME_PATTERN.fullmatch, samples[name]))
    ]
    if (selector := options.get("image_column")) is not None:
        table.image_column = table.resolve_column("image_column", selector)
    elif table.row_numbers:
        table.image_column = _infer_image_column(table, match_counts, path_columns, matcher)
    table.extra_image_columns = [name for name in path_columns if name != table.image_column]


def _count_image_matches(samples: dict[str, set[str]], matcher: ImageMatcher) -> dict[str, int]:
    """Return the nonzero match counts by column, for the first predicate that matches any cell."""
    for refers_to_image in get_image_predicates(matcher):
        counts = {
            name: sum(map(bool, map(refers_to_image, cells))) for name, cells in samples.items()
        }
        if any(counts.values()):
            return {name: count for name, count in counts.items() if count}
    return {}


def _infer_image_column(
    table: LabelTable, match_counts: dict[str, int], path_columns: list[str], matcher: ImageMatcher
) -> str:
    if not match_counts:
        raise table.build_error(
            "No column names an image. Check the image directory, or pass "
            f"{format_option('image_column')}."
        )
    names = path_columns or list(match_counts)
    names = [name for name in names if not is_mask_column(table, name)] or names
    if not path_columns:
        names = _narrow_id_columns(table, names, match_counts)
    if len(names) > 1:
        matches = [
            list(map(matcher.find_candidates, table.columns[name][:SAMPLE_ROW_COUNT]))
            for name in names
        ]
        if any(column_matches != matches[0] for column_matches in matches):
            raise UsageError(
                f"The image column of {escape_unprintable(table.path)} is ambiguous: "
                f"{format_name_list(names)}. Pass {format_option('image_column')}."
            )
    return names[0]


def _narrow_id_columns(
    table: LabelTable, names: list[str], match_counts: dict[str, int]
) -> list[str]:
    """Narrow the candidates `names` by header, since row numbers and labels can match `1.png`."""
    # A column with a name such as `image` is a candidate even if its images are missing.
    image_headers = list(filter(_IMAGE_HEADER.fullmatch, table.columns))
    names = [name for name in image_headers if name in match_counts] or [*image_headers, *names]
    if len(names) > 1 and match_counts.keys() >= set(names):
        names = list(filter(_ID_HEADER.fullmatch, names)) or names
        names = [name for name in names if name not in table.unnamed_columns] or names
        max_match_count = max(match_counts[name] for name in names)
        names = [name for name in names if 2 * match_counts[name] > max_match_count]
    return names
