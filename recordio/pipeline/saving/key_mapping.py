"""Maps column names to stored keys, which can differ for a spec with `key=` or `like=`."""

from recordio.errors import UsageError
from recordio.features.images.base import get_image_spec
from recordio.features.images.boxes import Boxes, Geometry
from recordio.features.images.image import Image
from recordio.features.schema import Features
from recordio.features.specs.payload import Payload
from recordio.formatting import format_name_list


class KeyMapping:
    """The keys under which `save` stores the columns of one source.

    `read_features` are the resolved specs that the source is read with, and `stored_features` are
    the specs of its records as they are stored.
    """

    def __init__(self, read_features: Features, stored_features: Features) -> None:
        self._read_features = read_features
        self._stored_features = stored_features

    def map_unchanged_column(self, output_name: str, input_name: str) -> list[tuple[str, str]]:
        """Return an (input key, output key) pair for each stored key of an unchanged column.

        The column was read as `input_name`, and a `map` may have renamed it to `output_name`.
        """
        spec = self._read_features.get(input_name)
        if isinstance(spec, Geometry | Payload):
            return []
        if isinstance(spec, Boxes):
            box_keys = (spec.get_stored_key(input_name), *spec.get_dependencies(input_name))
            return [(key, key) for key in box_keys]
        key = self._get_stored_key(input_name)
        return [(key, key if output_name == input_name else output_name)]

    def map_changed_column(self, name: str) -> str:
        """Return the output key of the column `name`, which a `map` has changed.

        Raises `UsageError` if the new value would be inconsistent with the rest of the record.
        """
        spec = self._read_features.get(name)
        if spec is None:
            return name
        if isinstance(spec, Boxes | Geometry):
            raise UsageError(
                f"map() changed {name!r}, but a {type(spec).__name__} column cannot be stored. To "
                "change boxes, read their stored keys with VarLen."
            )
        if isinstance(spec, Payload):
            raise UsageError(
                f"map() changed the Payload column {name!r}. To store it, return no other key."
            )
        key = self._get_stored_key(name)
        other_names = [
            other_name
            for other_name in self._read_features
            if other_name != name and self._get_stored_key(other_name) == key
        ]
        if other_names:
            raise UsageError(
                f"map() changed {name!r}, but {format_name_list(map(repr, other_names))} is read "
                f"from the same key, {key!r}. Read each key once."
            )
        is_reference = any(other.reference_name == name for other in self._read_features.values())
        if (spec.reference_name or is_reference) and self._has_geometric_transform(name):
            raise UsageError(
                f"map() changed {name!r} after a crop, flip or resize, so it is no longer aligned "
                "with the rest of the stored record. To store it, read the image with Image() and "
                "no crop, flip or size."
            )
        return key

    def _get_stored_key(self, name: str) -> str:
        key = getattr(self._read_features.get(name), "key", None)
        return key if isinstance(key, str) else name

    def _has_geometric_transform(self, name: str) -> bool:
        """Return whether column `name`, or its `like=` image, is cropped, flipped or resized."""
        spec = self._read_features[name]
        if spec.reference_name:
            return self._has_geometric_transform(spec.reference_name)
        image_spec = get_image_spec(spec)
        assert isinstance(image_spec, Image)
        stored_spec = self._stored_features.get(self._get_stored_key(name))
        is_resized = image_spec.size not in (None, getattr(stored_spec, "size", None))
        return bool(image_spec.crop or image_spec.flip or is_resized)
