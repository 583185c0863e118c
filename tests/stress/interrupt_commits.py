"""Interrupts each writing command at each file operation, and then runs each other command.

python tests/stress/interrupt_commits.py [--sample N] [--seed 0] [--first COMMAND]

The output directory has several splits. The first command runs in a forked process, which stops
before each file operation, and a reader must then get the old or the new dataset. For each distinct
state of the directory and its locks, each second command runs twice: after the first has been
killed, and while it is paused. The result must equal that of running the successful commands
serially. States that differ only inside a staging directory count as one.
"""

import argparse
import functools
import gc
import itertools
import logging
import mmap
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import PIL.Image

import recordio
from recordio import system
from recordio.shards.discovery.shard_search import open_shards
from recordio.storage import locks

SPLITS = ("train", "val", "test")
CLASS_NAMES = ["a", "b"]
REPORT_FILE_NAMES = ("table.parquet", "sheet.png", "page.html")
# The audit events that count as file operations, besides opening a file for writing.
FILE_AUDIT_EVENTS = {"os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "fcntl.flock"}
# The statuses of a command. REJECTED means a conflict with another writer, and CRASHED an exception
# that isn't a recordio.Error.
SUCCEEDED, FAILED, REJECTED, CRASHED = 0, 1, 2, 99


def write_images(directory, color, class_names, splits):
    for split_index, split in enumerate(splits):
        for class_index, class_name in enumerate(class_names):
            path = directory / split / class_name / "0.png"
            path.parent.mkdir(parents=True)
            PIL.Image.new("RGB", (2, 2), (color, split_index, class_index)).save(path)


def write_record(writer, source):
    with writer:
        writer.write({"source": source.name, "label": 0})


def create_source(source, color):
    """Write the inputs of all commands. `color` makes the output of each source distinguishable."""
    write_images(source / "images", color, [*CLASS_NAMES, "c"], ["train", "val"])
    write_images(source / "additions", color + 1, CLASS_NAMES[:1], ["train"])
    write_images(source / "other", color + 2, CLASS_NAMES, ["train", "val"])
    recordio.convert_images(source / "other", source / "shards")
    (source / "table.jsonl").write_text(f'{{"color": {color}}}\n')


TRAIN_OPTIONS = {"split": "train", "overwrite": True}
WRITER_OPTIONS = {"class_names": CLASS_NAMES, "overwrite": True}
# Each command takes a directory from `create_source`, and the output directory.
COMMANDS = {
    "convert": lambda source, output: recordio.convert_images(
        source / "images", output, threads=1, overwrite=True
    ),
    "append": lambda source, output: recordio.convert_images(
        source / "additions", output, threads=1, append=True
    ),
    "reshard": lambda source, output: recordio.reshard(
        source / "shards", output, shards=2, threads=1, **TRAIN_OPTIONS
    ),
    "repair": lambda source, output: recordio.repair(
        source / "shards", output, threads=1, overwrite=True
    ),
    "import": lambda source, output: recordio.import_table(
        source / "table.jsonl", output / "train.tfrecord", overwrite=True
    ),
    "index": lambda source, output: recordio.index(output, split="train", threads=1),
    "index --dali": lambda source, output: recordio.index(
        output, split="val", dali=True, threads=1
    ),
    "extract": lambda source, output: recordio.extract(
        source / "shards", output, threads=1, **TRAIN_OPTIONS
    ),
    "export": lambda source, output: recordio.export(
        source / "shards", output / "table.parquet", threads=1, **TRAIN_OPTIONS
    ),
    "view": lambda source, output: recordio.view(
        source / "shards", output / "sheet.png", count=1, **TRAIN_OPTIONS
    ),
    "inspect --html": lambda source, output: recordio.inspect(
        source / "shards", html=output / "page.html", threads=1, **TRAIN_OPTIONS
    ),
    "Writer": lambda source, output: write_record(
        recordio.Writer(output / "val.tfrecord-00000-of-00001", **WRITER_OPTIONS), source
    ),
    "Writer(append)": lambda source, output: write_record(
        recordio.Writer(output / "test.tfrecord", append=True), source
    ),
    "ShardedWriter": lambda source, output: write_record(
        recordio.ShardedWriter(output / "val.tfrecord", 1, **WRITER_OPTIONS), source
    ),
    "save": lambda source, output: (
        recordio.Dataset(source / "shards", split="train")
        .take(1)
        .save(output / "train.tfrecord", overwrite=True)
    ),
}


class Step(NamedTuple):
    """A command of COMMANDS, and the name of the source directory that it reads."""

    source_name: str
    command_name: str


class SerialResult(NamedTuple):
    """The last status, and the contents of the output directory, after uninterrupted steps."""

    status: int
    dataset: dict
    images: set


def run_command(command):
    """Call `command`, and return SUCCEEDED, FAILED or REJECTED."""
    try:
        command()
    except recordio.Error as error:
        is_input_changed = isinstance(error, recordio.DataError) and error.kind == "changed"
        # A conflict between writers has no exception type of its own.
        is_conflict = "another writer" in str(error).lower()
        return REJECTED if is_input_changed or is_conflict else FAILED
    return SUCCEEDED


class StoppedProcess:
    """Runs `command` in a child that stops before each file operation from `operation_index` on.

    `status` is None until the child has exited.
    """

    # The offsets of two bytes that the parent and the child share.
    _SHOULD_STOP, _LOCK_CALL_COUNT = 0, 1

    def __init__(self, command, operation_index=0):
        self.status = None
        self._first_stop_index = operation_index
        self._operation_indices = itertools.count()
        self._shared_memory = mmap.mmap(-1, 2)
        self._shared_memory[self._SHOULD_STOP] = True
        self._pid = os.fork()
        if self._pid == 0:
            try:
                sys.addaudithook(self._handle_audit_event)
                os._exit(run_command(command))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(CRASHED)
        self._wait_for_stop_or_exit()

    def _handle_audit_event(self, event, arguments):
        is_open_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event not in FILE_AUDIT_EVENTS and not is_open_for_writing:
            return
        operation_index = next(self._operation_indices)
        if operation_index >= self._first_stop_index and self._shared_memory[self._SHOULD_STOP]:
            os.kill(os.getpid(), signal.SIGSTOP)
        if event == "fcntl.flock":
            self._shared_memory[self._LOCK_CALL_COUNT] += 1

    def _wait_for_stop_or_exit(self):
        _, wait_status = os.waitpid(self._pid, os.WUNTRACED)
        if not os.WIFSTOPPED(wait_status):
            self.status = os.waitstatus_to_exitcode(wait_status)

    @property
    def lock_call_count(self):
        return self._shared_memory[self._LOCK_CALL_COUNT]

    def run_next_operation(self):
        os.kill(self._pid, signal.SIGCONT)
        self._wait_for_stop_or_exit()

    def run_to_completion(self):
        """Resume the child without further stops, and return its status."""
        self._shared_memory[self._SHOULD_STOP] = False
        while self.status is None:
            self.run_next_operation()
        return self.status

    def kill(self):
        if self.status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._wait_for_stop_or_exit()


def list_tree(directory):
    """Return each path and inode, except for those inside staging directories."""
    entries = []
    for parent, directory_names, file_names in os.walk(directory):
        entries += [(parent, name, 0) for name in directory_names]
        directory_names[:] = [name for name in directory_names if not name.endswith(".tmp")]
        entries += [(parent, name, os.stat(f"{parent}/{name}").st_ino) for name in file_names]
    return frozenset(entries)


def read_dataset(directory):
    """Return all records, metadata and report files in `directory`, after validating it."""
    report = recordio.validate(directory, threads=1)
    assert report["ok"], report["problems"]
    shard_set = open_shards(directory, allow_multiple_splits=True)
    dali_index_names = [Path(path).name for path in shard_set.ignored_files if ".idx" in path]
    contents = {"splits with DALI indexes": {name.split(".")[0] for name in dali_index_names}}
    for split in SPLITS:
        shards = [shard for shard in shard_set.shards if shard.split == split]
        blocks = (block for shard in shards for block in shard.iter_blocks())
        payloads = [bytes(payload) for block in blocks for payload in block.iter_payloads()]
        contents[split] = payloads, [shard.sidecar.manifest.class_names for shard in shards]
    contents["TFDS metadata"] = [
        (metadata.splits, metadata.features, metadata.read_class_names("label"))
        for metadata in shard_set.tfds_metadata
    ]
    return contents | {name: (directory / name).read_bytes() for name in REPORT_FILE_NAMES}


def read_images(directory):
    """Return the path and bytes of each image that `extract` has written."""
    return {(path, path.read_bytes()) for path in directory.glob("[ab]/*.png")}


class Campaign:
    """Runs pairs of steps on an output directory, which it resets from snapshots in `root`."""

    def __init__(self, root):
        self.root = root
        self.output = root / "output"
        self.counts = Counter()
        for source_name, color in (("initial", 10), ("first", 20), ("second", 30)):
            create_source(root / source_name, color)
        recordio.convert_images(root / "initial/other", self.output)
        recordio.index(self.output, split="train", dali=True)
        for command_name in ("Writer(append)", "extract", "export", "view", "inspect --html"):
            COMMANDS[command_name](root / "initial", self.output)
        self.save_snapshot("old")
        self.run_serially = functools.cache(self.run_serially)

    def save_snapshot(self, name):
        shutil.rmtree(self.root / name, ignore_errors=True)
        shutil.copytree(self.output, self.root / name)

    def restore_snapshot(self, name):
        shutil.rmtree(self.output)
        # Hard links are safe, because no command modifies a file in place.
        shutil.copytree(self.root / name, self.output, copy_function=os.link)

    def bind_command(self, step):
        source = self.root / step.source_name
        return functools.partial(COMMANDS[step.command_name], source, self.output)

    def run_serially(self, *steps):
        """Return the result of `steps` on the old dataset. This may reset the output directory."""
        self.restore_snapshot("old")
        status = SUCCEEDED
        for step in steps:
            status = run_command(self.bind_command(step))
        return SerialResult(status, read_dataset(self.output), read_images(self.output))

    def start_step(self, step, operation_index):
        self.restore_snapshot("old")
        return StoppedProcess(self.bind_command(step), operation_index)

    def find_interruptions(self, first_step):
        """Check what a reader gets at each file operation of `first_step`.

        Return a check method and an operation index for each distinct state. A kill releases all
        locks, so they distinguish states only for `check_paused`.
        """
        old, new = self.run_serially(), self.run_serially(first_step)
        assert new.status == SUCCEEDED
        allowed_datasets = [old.dataset, new.dataset]
        kill_indices, pause_indices = {}, {}  # the first operation index of each state
        process = self.start_step(first_step, 0)
        try:
            operation_index = 0
            while process.status is None:
                dataset = read_dataset(self.output)
                assert dataset in allowed_datasets, f"{first_step} at operation {operation_index}"
                # After the new dataset has appeared, the old one must not reappear.
                allowed_datasets = allowed_datasets[allowed_datasets.index(dataset) :]
                images = read_images(self.output)
                assert images <= old.images | new.images
                assert len(images) == len(old.images)

                tree = list_tree(self.output)
                kill_indices.setdefault(tree, operation_index)
                pause_indices.setdefault((tree, process.lock_call_count), operation_index)
                self.counts["file operations"] += 1
                process.run_next_operation()
                operation_index += 1
        finally:
            process.kill()
        assert process.status == SUCCEEDED
        assert read_dataset(self.output) == new.dataset
        return [
            *((self.check_killed, index) for index in kill_indices.values()),
            *((self.check_paused, index) for index in pause_indices.values()),
        ]

    def check_killed(self, first_step, operation_index, second_steps):
        """Kill `first_step` at `operation_index`, and run each second step on what it left."""
        self.start_step(first_step, operation_index).kill()
        dataset = read_dataset(self.output)
        self.save_snapshot("killed")
        committed_steps = [] if dataset == self.run_serially().dataset else [first_step]
        for second_step in second_steps:
            expected = self.run_serially(*committed_steps, second_step)
            self.restore_snapshot("killed")
            assert run_command(self.bind_command(second_step)) == expected.status, second_step
            assert read_dataset(self.output) == expected.dataset, second_step
            if second_step.command_name == "extract":
                assert read_images(self.output) == expected.images, second_step
            self.counts["kills"] += 1

    def check_paused(self, first_step, operation_index, second_steps):
        """Run each second step while `first_step` is paused at `operation_index`."""
        remaining_steps = list(second_steps)
        while remaining_steps:
            process = self.start_step(first_step, operation_index)
            successful_steps = []  # at most one
            try:
                tree = list_tree(self.output)
                # A rejected step changes nothing, so the next one reuses the paused process.
                while remaining_steps and not successful_steps and list_tree(self.output) == tree:
                    second_step = remaining_steps.pop()
                    second_status = run_command(self.bind_command(second_step))
                    if second_status == SUCCEEDED:
                        successful_steps.append(second_step)
                    self.counts["pauses"] += 1
                    self.counts["rejected"] += second_status == REJECTED
                paused_dataset = read_dataset(self.output)
                first_status = process.run_to_completion()
            finally:
                process.kill()
            assert first_status in (SUCCEEDED, FAILED, REJECTED)
            assert successful_steps or first_status == SUCCEEDED, f"both failed: {second_step}"
            final_contents = read_dataset(self.output), read_images(self.output)
            stale_names = [
                name for name in os.listdir(self.output) if name.endswith((".old", ".lock"))
            ]
            assert not stale_names, second_step

            # While it was paused, the first step may or may not have committed.
            orders = [successful_steps, [first_step, *successful_steps]]
            results = (self.run_serially(*order) for order in orders)
            assert any(paused_dataset == result.dataset for result in results), second_step

            if first_status == SUCCEEDED:
                orders = [[first_step, *successful_steps], [*successful_steps, first_step]]
            else:
                orders = [successful_steps]
            results = (self.run_serially(*order) for order in orders)
            allowed_contents = ((result.dataset, result.images) for result in results)
            assert final_contents in allowed_contents, second_step

    def run(self, first_command_names, sample_size, seed):
        """Check all interruptions and second steps, or `sample_size` for each first command."""
        rng = random.Random(seed)
        all_second_steps = [Step("second", name) for name in COMMANDS]
        for command_name in first_command_names:
            first_step = Step("first", command_name)
            interruptions = self.find_interruptions(first_step)
            if sample_size is None:
                cases = [(interruption, all_second_steps) for interruption in interruptions]
            else:
                pairs = list(itertools.product(interruptions, all_second_steps))
                sample = rng.sample(pairs, sample_size)
                cases = [(interruption, [step]) for interruption, step in sample]
            for (check, operation_index), second_steps in cases:
                try:
                    check(first_step, operation_index, second_steps)
                except BaseException as error:
                    note = f"{check.__name__}: {command_name} at operation {operation_index}."
                    error.add_note(note)
                    raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="cases for each first command (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--first", choices=COMMANDS, action="append", help="a command to interrupt (default: all)"
    )
    options = parser.parse_args()
    logging.getLogger("recordio").setLevel(logging.ERROR)
    locks.COMMIT_TIMEOUT = locks.LISTING_TIMEOUT = 0  # a paused process never releases its locks
    system.sync_path = lambda path: None  # a killed process loses no data that it has written
    with tempfile.TemporaryDirectory() as root:
        os.environ["RECORDIO_CACHE"] = os.path.join(root, "cache")
        campaign = Campaign(Path(root))
        gc.freeze()  # a forked process then copies fewer pages
        campaign.run(options.first or COMMANDS, options.sample, options.seed)
    print(f"Every reader got the last commit: {dict(campaign.counts)}")


if __name__ == "__main__":
    main()
