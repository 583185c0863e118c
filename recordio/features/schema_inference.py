"""Infers the keys and types of records without specs, while parsing them."""

from recordio.errors import DataError
from recordio.features.columns.parser import Layout, ParsedColumn, Parser, get_payload
from recordio.features.schema import Schema
from recordio.types import Bytes, Ints

_SAMPLE_GROWTH_FACTOR = 4  # the size of the first round's sample, and its growth in each round


class SchemaInferrer:
    """Parses blocks with the keys that are known so far, and adds those of mismatched rows.

    Protobuf, which is slow, therefore parses only a few records of each block.

    exact_lengths: whether a list of a new length is also a mismatch.
    max_key_count: the number of keys after which new keys are ignored.
    include_feature_lists: if False, feature lists are ignored, and their rows always mismatch.
    """

    def __init__(
        self,
        exact_lengths: bool = False,
        max_key_count: int | None = None,
        include_feature_lists: bool = True,
    ) -> None:
        self.schema = Schema()
        self.layouts: dict[str, Layout] = {}
        self.first_error: tuple[int, DataError] | None = None  # a row that is not an Example
        self._exact_lengths = exact_lengths
        self._max_key_count = max_key_count
        self._include_feature_lists = include_feature_lists
        self._parser = Parser([], strict=True)

    @property
    def is_full(self) -> bool:
        """Whether `max_key_count` has been reached."""
        return len(self.layouts) == self._max_key_count

    def parse(
        self, data: Bytes, bounds: Ints, max_round_count: int = 64, retry_canonical: bool = True
    ) -> tuple[list[ParsedColumn], list[int]]:
        """Return a column for each of `layouts`, and the rows that still mismatch them.

        Each round adds a sample of the mismatched rows to the schema, and parses the block again.
        """
        columns, mismatched_rows = self._parser.parse(
            data, bounds, retry_canonical and bool(self.layouts)
        )
        if self._exact_lengths and not self.layouts:
            # An empty record matches the empty schema, but shows that all keys are optional.
            mismatched_rows = list(range(len(bounds) - 1))
        sampled_rows: set[int] = set()
        for _ in range(max_round_count):
            sample_size = _SAMPLE_GROWTH_FACTOR * (len(sampled_rows) + 1)
            rows = [row for row in mismatched_rows if row not in sampled_rows][:sample_size]
            if not rows or self.is_full:
                break
            sampled_rows.update(rows)
            for row in rows:
                try:
                    self.schema.add_payload(get_payload(data, bounds, row))
                except DataError as error:
                    self.first_error = self.first_error or (row, error)
            self._update_layouts()
            columns, mismatched_rows = self._parser.parse(data, bounds, retry_canonical)
        return columns, mismatched_rows

    def _update_layouts(self) -> None:
        """Update `layouts` from `schema`, and replace the parser if they have changed."""
        layouts = dict(self.layouts)
        for key, spec in self.schema.get_features().items():
            layout = spec.layout
            if layout.is_feature_list and not self._include_feature_lists:
                continue
            if not self._exact_lengths:
                layout = Layout(
                    layout.kind, is_optional=True, is_feature_list=layout.is_feature_list
                )
            if key in layouts or len(layouts) != self._max_key_count:
                layouts[key] = layout
        if layouts != self.layouts:
            self.layouts = layouts
            self._parser = Parser(list(layouts.items()), strict=not self.is_full)
