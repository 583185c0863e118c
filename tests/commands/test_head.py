"""head(): the first records, as JSON."""

import base64
import json

import numpy as np
from support.files import write_file
from support.frames import encode_frames

import recordio


def test_every_value_type_converts_to_json_without_loss(tmp_path):
    example = {
        "integer": [-(2**63)],
        "float": [0.1, float("nan"), -float("inf")],
        "text": "é\0",
        "binary": b"\xff",
        "null": None,
        "empty": np.empty(0, int),
    }
    path = write_file(tmp_path / "x", encode_frames([recordio.encode_example(example), b"\xff"]))
    example_record, other_record = recordio.head(path)
    assert json.loads(json.dumps(example_record["features"], allow_nan=False)) == {
        "integer": {"int64": [-(2**63)]},
        "float": {"float32": [0.1, "nan", "-inf"]},
        "text": {"text": ["é\0"]},
        "binary": {"base64": ["/w=="]},
        "null": None,
        "empty": {"int64": []},
    }
    assert base64.b64decode(other_record["base64"]) == b"\xff"
