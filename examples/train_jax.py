"""Train a digit classifier in JAX. Requires jax and scikit-learn."""

import tempfile

import jax
import jax.numpy as jnp
from digits import create_digit_shards

from recordio import Dataset, Fixed, Image

FEATURES = {"image": Image((8, 8), channels=1, dtype="float32"), "label": Fixed("int64")}
LEARNING_RATE = 0.3


def compute_logits(weights, images):
    return jax.nn.relu(images.reshape(-1, 64) @ weights[0]) @ weights[1]


def compute_loss(weights, batch):
    """Return the mean cross-entropy of `batch`, whose labels are one-hot."""
    log_probabilities = jax.nn.log_softmax(compute_logits(weights, batch["image"]))
    return -(log_probabilities * batch["label"]).sum(1).mean()


@jax.jit
def update_weights(weights, batch):
    """Return `weights` after one step of gradient descent on `batch`."""
    gradients = jax.grad(compute_loss)(weights, batch)
    return jax.tree.map(
        lambda value, gradient: value - LEARNING_RATE * gradient, weights, gradients
    )


def main(shard_directory):
    train_records = Dataset(shard_directory, FEATURES, split="train").cache().shuffle()
    train_batches = train_records.batch(32, drop_remainder=True).one_hot("label")
    val_batch = Dataset(shard_directory, FEATURES, split="val")[:]
    hidden_key, output_key = jax.random.split(jax.random.key(0))
    weights = [
        jax.random.normal(hidden_key, (64, 64)) / 8,
        jax.random.normal(output_key, (64, 10)) / 8,
    ]
    for epoch in range(15):
        for batch in train_batches:
            weights = update_weights(weights, batch)
        is_correct = compute_logits(weights, val_batch["image"]).argmax(1) == val_batch["label"]
        print(f"epoch {epoch}: accuracy {jnp.mean(is_correct):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(create_digit_shards(directory))
