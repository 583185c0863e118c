"""Chooses one crop and flip for each image, and applies it to all features aligned with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import numpy as np

from recordio.features.columns.containers import Columns, Ragged
from recordio.features.images.base import get_image_spec
from recordio.features.images.boxes import Boxes, Geometry, filter_objects
from recordio.features.images.deferred import defer_views
from recordio.features.images.image import Image
from recordio.features.images.image_column import ImageColumn, ImageView
from recordio.features.specs.base import DecodeContext, Spec
from recordio.imaging.geometry import CropTable, compute_affine_matrices


class JointTransform:
    """The last step of decoding, for the result of `resolve_features`. It is thread-safe.

    `bool(self)` is False without images. `input_specs` describes the columns that `apply` needs.
    """

    def __init__(self, features: Mapping[str, Spec]) -> None:
        self._features = features
        self._box_specs = {name: spec for name, spec in features.items() if isinstance(spec, Boxes)}
        self._geometry_specs = {
            name: spec for name, spec in features.items() if isinstance(spec, Geometry)
        }
        self._reference_names = {spec.reference_name for spec in features.values()}
        # Views that can share one decoding also share one input column, named after the first.
        view_groups: dict[object, list[ImageView]] = {}
        for name, spec in features.items():
            if image_spec := get_image_spec(spec):
                decoding = spec.layout, image_spec.array_spec, type(image_spec), image_spec.channels
                group_key = spec.get_stored_key(name), decoding
                view_groups.setdefault(group_key, []).append(self._create_view(name))
        self._views_by_input = {views[0].name: views for views in view_groups.values()}
        derived_names = {view.name for views in view_groups.values() for view in views[1:]}
        derived_names |= self._geometry_specs.keys()
        self.input_specs = {
            name: spec for name, spec in features.items() if name not in derived_names
        }

    @property
    def image_column_names(self) -> list[str]:
        """The names of the input columns that contain images. `apply` does not modify those."""
        return list(self._views_by_input)

    def __bool__(self) -> bool:
        return bool(self._views_by_input)

    def _create_view(self, name: str) -> ImageView:
        spec = self._features[name]
        image_spec = get_image_spec(spec)
        assert image_spec
        reference_name = spec.reference_name
        if reference_name in self._box_specs:
            reference_name = self._box_specs[reference_name].like
        reference_spec = get_image_spec(self._features[reference_name or name])
        if not isinstance(reference_spec, Image):
            return ImageView(name, image_spec, None)
        return ImageView(
            name,
            image_spec,
            reference_spec.size,
            reference_spec.needs_padding,
            reference_name,
            self._get_random_view_index(name) if spec.is_random else 0,
        )

    def _get_random_view_index(self, view_name: str) -> int:
        """Return the index of a view among the random views of its stored key.

        They are sorted by name, because checkpoints do not store the order of the features.
        """
        key = self._features[view_name].get_stored_key(view_name)
        names = [
            name
            for name, spec in self._features.items()
            if spec.is_random and spec.get_stored_key(name) == key
        ]
        return sorted(names, key=lambda name: (name != key, name)).index(view_name)

    def apply(self, inputs: Columns, context: DecodeContext) -> Columns:
        """Return the column of each feature, given the columns that `input_specs` have built."""
        image_columns = {
            name: ImageColumn(inputs[name], views, context)
            for name, views in self._views_by_input.items()
        }
        if context.cache_columns:
            inputs = inputs | {name: images.decode_all() for name, images in image_columns.items()}
        image_crops, record_crops = self._compute_crops(image_columns)
        columns = dict(inputs)
        for name, geometry_spec in self._geometry_specs.items():
            matrices = compute_affine_matrices(record_crops[str(geometry_spec.like)])
            columns[name] = matrices.astype(np.float32)
        for images in image_columns.values():
            for view in images.views:
                if view.reference_name is not None:
                    image_crops[view.name] = images.repeat_for_images(
                        record_crops[view.reference_name]
                    )
            if images.is_deferred:
                columns |= defer_views(images, image_crops)
            else:
                columns |= images.resample_views(image_crops)
        for name, box_spec in self._box_specs.items():
            self._transform_boxes(name, columns, record_crops[str(box_spec.like)])
        if context.cache_columns:
            context.cache_columns(inputs)
        return {name: columns[name] for name in self._features}

    def _compute_crops(
        self, image_columns: Mapping[str, ImageColumn]
    ) -> tuple[dict[str, CropTable], dict[str, CropTable]]:
        """Return two dicts of crops by view name, for the views that have no reference.

        The first has a row for each image. The second has a row for each record, and includes only
        the views that other features refer to.
        """
        image_crops = {}
        record_crops = {}
        for images in image_columns.values():
            primary_views = [view for view in images.views if view.reference_name is None]
            if not primary_views:
                continue
            is_referenced = any(view.name in self._reference_names for view in primary_views)
            sizes = images.read_sizes(must_be_valid=is_referenced)
            for view in primary_views:
                crops = image_crops[view.name] = images.compute_crop_parameters(view, sizes)
                if view.name in self._reference_names:
                    record_crops[view.name] = images.get_record_crops(crops, view)
        return image_crops, record_crops

    def _transform_boxes(self, boxes_name: str, columns: Columns, crops: CropTable) -> None:
        """Transform one column of boxes, and drop the invisible ones from all aligned `columns`."""
        box_spec = self._box_specs[boxes_name]
        boxes, is_visible = box_spec.transform_boxes(cast(Ragged, columns[boxes_name]), crops)
        columns[boxes_name] = boxes
        is_retained = is_visible | (not box_spec.drop)
        for name, spec in self._features.items():
            if boxes_name in (name, spec.reference_name):
                column = cast(Ragged, columns[name])
                columns[name] = filter_objects(name, column, boxes.lengths, is_retained)
