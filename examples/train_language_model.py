"""Train a bigram language model in JAX on packed sequences: on two processes, then resumed on one.

Run it without arguments. It starts the training processes itself, as a cluster launcher would.
"""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from recordio import Dataset

SEQUENCE_LENGTH = 256
VOCABULARY_SIZE = 257
GLOBAL_BATCH_SIZE = 16
STEPS_PER_RUN = 20
LEARNING_RATE = 5


def write_corpus(directory):
    """Write two synthetic text files, with one document per line."""
    (directory / "sums").write_text("".join(f"{i} + {i} = {2 * i}\n" for i in range(3000)))
    (directory / "prose").write_text(
        "".join(f"{'so it goes, ' * (i % 30)}on\n" for i in range(3000))
    )


def tokenize_line(line):
    """Return one token per byte of the text. Token 0 is reserved for padding."""
    return {"tokens": np.frombuffer(line["text"], np.uint8).astype(np.int32) + 1}


def create_iterator(directory, batch_size):
    """Return an infinite iterator over this rank's batches of packed sequences."""
    corpora = [
        Dataset.from_lines(directory / name).shuffle().repeat() for name in ("sums", "prose")
    ]
    documents = Dataset.mix(corpora, weights=[1, 2]).map(tokenize_line)
    sequences = documents.pack({"tokens": SEQUENCE_LENGTH}, too_long="split")
    return iter(sequences.distribute().batch(batch_size))


def run_training(directory, coordinator_address, world_size, rank):
    """Train on one rank, resuming from any checkpoint in `directory`, and save a new one there."""
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize(
        coordinator_address, world_size, rank, coordinator_bind_address=coordinator_address
    )

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(logits, tokens, segment_ids):
        """Compute the cross-entropy of predicting each token from the previous one."""
        is_same_document = segment_ids[:, 1:] == segment_ids[:, :-1]
        loss_mask = is_same_document & (segment_ids[:, 1:] > 0)
        log_probabilities = jax.nn.log_softmax(logits)[tokens[:, :-1], tokens[:, 1:]]
        return -(log_probabilities * loss_mask).sum() / loss_mask.sum()

    batches = create_iterator(directory, GLOBAL_BATCH_SIZE // world_size)
    logits = np.zeros((VOCABULARY_SIZE, VOCABULARY_SIZE), np.float32)
    first_step = 1
    states = [json.loads(path.read_text()) for path in directory.glob("state-*.json")]
    if states:
        batches.load_state_dict(states)  # a new world size requires the states of all ranks
        logits = np.load(directory / "logits.npy")
        first_step += STEPS_PER_RUN
    for step in range(first_step, first_step + STEPS_PER_RUN):
        batch = next(batches)
        rank_result = compute_loss_and_gradient(
            logits, batch["tokens"], batch["tokens_segment_ids"]
        )
        losses, gradients = multihost_utils.process_allgather(rank_result)
        logits = logits - LEARNING_RATE * gradients.mean(0)
        if rank == 0 and step % 10 == 0:
            print(f"step {step} on {world_size}: loss {losses.mean():.3f}")
    (directory / f"state-{rank}.json").write_text(json.dumps(batches.state_dict()))
    if rank == 0:
        np.save(directory / "logits.npy", logits)


def start_ranks(directory, world_size):
    """Run this script in `world_size` processes, and wait for all of them."""
    with socket.create_server(("127.0.0.1", 0)) as server:  # finds a free port
        coordinator_address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, __file__, directory, coordinator_address, str(world_size)]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(world_size)]
    exit_codes = [process.wait() for process in processes]
    if any(exit_codes):
        sys.exit(f"A training process failed. Exit codes by rank: {exit_codes}.")


def main():
    if sys.argv[1:]:  # this process is a rank that start_ranks() started
        directory, coordinator_address, world_size, rank = sys.argv[1:]
        run_training(Path(directory), coordinator_address, int(world_size), int(rank))
        return
    with tempfile.TemporaryDirectory() as directory:
        write_corpus(Path(directory))
        start_ranks(directory, world_size=2)
        start_ranks(directory, world_size=1)


if __name__ == "__main__":
    main()
