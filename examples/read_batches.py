"""Read shuffled batches of arrays from the output of `recordio convert`.

Usage: python examples/read_batches.py SHARD_DIRECTORY
"""

import sys

from recordio import Dataset, Fixed, Image

features = {"image": Image((64, 64), crop="random", flip=True), "label": Fixed("int64")}
dataset = Dataset(sys.argv[1], features)
batches = dataset.shuffle(seed=0).batch(16)

print(f"{len(dataset)} images of {', '.join(dataset.class_names)}")
for epoch in range(2):
    for batch in batches:
        print(f"epoch {epoch}: {batch['image'].dtype}{list(batch['image'].shape)}", batch["label"])
