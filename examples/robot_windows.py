"""Read shuffled windows of robot episodes, each with two camera frames and the next four actions.

Usage: python examples/robot_windows.py DIRECTORY
DIRECTORY is the TFDS directory of an RLDS dataset, such as Bridge.
"""

import sys

from recordio import Dataset, Image, VarLen

FEATURES = {
    "image": Image(48, key="steps/observation/image_0", crop="shift", resize=56, many=True),
    "action": VarLen("float32", 7, key="steps/action"),
}


def split_windows(batch):
    """Return the frames up to the current step, which is index 1, and the actions from it on."""
    return {
        "images": batch["image"][:, :2],
        "actions": batch["action"][:, 1:],
        "action_mask": batch["window_mask"][:, 1:],
    }


windows = Dataset(sys.argv[1], FEATURES, split="train").windows(5, pad=(1, 3))
print(f"{len(windows)} windows")
for batch in windows.shuffle().batch(32).map(split_windows).take(2):
    print({key: value.shape for key, value in batch.items()})
