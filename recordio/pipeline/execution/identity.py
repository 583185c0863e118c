"""Describes a pipeline in a checkpoint, so that the state can't be loaded into another pipeline.

The keys and the exact texts are stored, and must not change.
"""

import hashlib
from collections.abc import Mapping
from typing import TypeAlias

from recordio.errors import UsageError
from recordio.pipeline.core.stage import Stage
from recordio.types import Json

PipelineIdentity: TypeAlias = dict[str, str]

STAGES_KEY = "chain"
_DATA_KEY = "data"
_FEATURES_KEY = "features"

_MAX_DATA_LENGTH = 80
_MAX_FEATURES_LENGTH = 140
_MAX_STAGES_LENGTH = 220


def compute_identity(root: Stage) -> PipelineIdentity:
    """Return the descriptions of the pipeline's data, features and stages."""
    sources = root.properties.sources
    fingerprints = "; ".join(source.get_fingerprint() for source in sources)
    features = "; ".join(
        f"{key}: {spec!r}"
        for source in sources
        for key, spec in sorted(source.get_checkpoint_features().items())
    )
    return {
        _DATA_KEY: _abbreviate_text(fingerprints, _MAX_DATA_LENGTH),
        _FEATURES_KEY: _abbreviate_text(features, _MAX_FEATURES_LENGTH),
        STAGES_KEY: describe_stages(root),
    }


def describe_stages(root: Stage) -> str:
    """Return the value of `STAGES_KEY` for this pipeline."""
    descriptions = (stage.describe() for stage in root.list_stages())
    return _abbreviate_text(".".join(filter(None, descriptions)), _MAX_STAGES_LENGTH)


def check_identity(root: Stage, identity: PipelineIdentity, state: Mapping[str, Json]) -> None:
    """Raise unless `state` was saved with `identity`, which is the identity of `root`."""
    # Specs from another tool's metadata follow from the data, and releases differ in reading them.
    ignores_features = all(source.has_external_features for source in root.properties.sources)
    differences = [
        f"\n  {key}"
        f"\n    saved:   {_abbreviate_text(str(state[key]), _MAX_STAGES_LENGTH)}"
        f"\n    current: {description}"
        for key, description in identity.items()
        if state[key] != description and not (ignores_features and key == _FEATURES_KEY)
    ]
    if differences:
        raise UsageError(
            f"state was saved from another dataset. These keys differ:{''.join(differences)}"
        )


def _abbreviate_text(text: str, max_length: int) -> str:
    """Return `text` in ASCII that JSON need not escape. A hash replaces the end of a long text."""
    text = ascii(text)[1:-1].replace("\\", "/").replace('"', "'")
    if len(text) <= max_length:
        return text
    suffix = f"... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return text[: max_length - len(suffix)] + suffix
