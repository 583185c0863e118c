"""The output directory of one conversion: its existing splits, and the transaction on it."""

import contextlib
from collections.abc import Iterable

from recordio.commands.convert.existing_splits import ExistingSplit, find_existing_splits
from recordio.errors import StorageError, UsageError
from recordio.formatting import format_name_list, format_option
from recordio.shards.writing.dataset_metadata import SPLIT_SET_PATTERN
from recordio.shards.writing.transaction import Transaction, update_recovered_shards
from recordio.storage.journal import SHARED_JOURNAL
from recordio.storage.resolver import resolve_store
from recordio.types import PathLike, StorageOptions


def format_set_name(split_name: str) -> str:
    return f"{split_name}.tfrecord*"


class OutputDirectory:
    """Tracks which of the `existing_splits` a conversion retains, appends to or replaces.

    `retained_splits` stay unchanged, `appended_splits` get new shards, and the rest are replaced.
    Except in a dry run, the output splits are claimed before any split is read, until `close`.
    """

    def __init__(
        self, path: PathLike | None, storage_options: StorageOptions, dry_run: bool
    ) -> None:
        self.store, self.path = resolve_store("" if path is None else path, storage_options)
        self._has_path = path is not None  # a dry run needs no output directory
        self._storage_options = storage_options
        self._is_dry_run = dry_run
        self._transaction: Transaction | None = None
        self.existing_splits: list[ExistingSplit] = []
        self.retained_splits: list[ExistingSplit] = []
        self.appended_splits: dict[str, ExistingSplit] = {}

    @property
    def transaction(self) -> Transaction:
        assert self._transaction
        return self._transaction

    @property
    def converted_splits(self) -> list[ExistingSplit]:
        """The existing splits whose files are named as `convert` names them."""
        return [
            split for split in self.existing_splits if SPLIT_SET_PATTERN.fullmatch(split.set_name)
        ]

    def claim_splits(self, split_names: Iterable[str], append: bool, overwrite: bool) -> None:
        """Claim the output splits, and then read the existing ones.

        With `append`, every existing split counts as retained until `claim_splits_for_append`.
        """
        set_names = [format_set_name(name) for name in split_names]
        if not self._is_dry_run:
            self._transaction = Transaction(
                self.store, self.path, SHARED_JOURNAL, append or overwrite, resume=True
            )
            self._transaction.claim_outputs(set_names, numbered=True)
        if self._has_path:
            self.existing_splits = list(
                find_existing_splits(self.store, self.path, self._storage_options)
            )
        self.retained_splits = [
            split for split in self.existing_splits if append or split.set_name not in set_names
        ]

    def claim_splits_for_append(self, split_names: Iterable[str]) -> None:
        """Claim the splits that receive images, once the new images are known."""
        set_names = [format_set_name(name) for name in split_names]
        self.retained_splits = [
            split for split in self.existing_splits if split.set_name not in set_names
        ]
        self.appended_splits = {
            split.name: split for split in self.existing_splits if split.set_name in set_names
        }
        if self._is_dry_run:
            return
        appended_splits = self.appended_splits.values()
        self.transaction.claim_outputs(set_names, numbered=True)
        update_recovered_shards(
            [shard for split in appended_splits for shard in split.shard_set.shards]
        )
        for set_name in set(set_names) - {split.set_name for split in appended_splits}:
            if foreign_files := self.transaction.get_claimed_shards(set_name):
                file_names = format_name_list((file.name for file in foreign_files), 3)
                raise UsageError(
                    f"{format_option('append', True)} requires a converted split, but "
                    f"{file_names} has records that convert did not write. Convert into another "
                    "directory."
                )

    def close(self) -> None:
        """Release the claims. Finished shards stay in the staging directory for the next run."""
        if self._transaction is None:
            return
        staging = self._transaction.staging
        with contextlib.suppress(StorageError):  # this must not hide the error of a failed commit
            if not staging.store.list_names(staging.path):
                staging.discard()
        self._transaction.release()
