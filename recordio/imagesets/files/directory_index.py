"""Lists and indexes the files under an image directory."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from recordio.format.file_signatures import detect_image_format
from recordio.imagesets.core.image_set import ImageFile, create_image_file
from recordio.imagesets.core.name_patterns import strip_extension
from recordio.storage.paths import casefold_name, join_path, to_relative_path
from recordio.storage.store import FileInfo, Store

# This includes formats that can't be decoded, so that such files are reported instead of ignored.
IMAGE_EXTENSION_REGEX = (
    r"\.(?:jpe?g|jpe|jfif|mpo|png|apng|bmp|dib|gif|tiff?|webp|p[bgpn]m|jp2|avif|hei[cf])"
)
IMAGE_NAME_PATTERN = re.compile(rf".*{IMAGE_EXTENSION_REGEX}", re.IGNORECASE | re.DOTALL)
_SYSTEM_FILE_NAME = re.compile(
    r"__MACOSX|@eaDir|\$RECYCLE\.BIN|thumbs\.db|desktop\.ini|Icon\r", re.IGNORECASE
)
_NON_IMAGE_NAME = re.compile(
    r".*\.(txt|jsonl?|xml|csv|tsv|md|npy|ya?ml)|.*\.tfrecord.*", re.IGNORECASE | re.DOTALL
)
_SIGNATURE_SIZE = 32  # the bytes that identify an image format


class DirectoryIndex:
    """The files under `directory`, which is traversed lazily and at most once.

    Hidden files, and system files such as `Thumbs.db`, are ignored.
    """

    def __init__(self, store: Store, directory: str) -> None:
        self.store = store
        self.directory = directory
        self._is_case_insensitive: bool | None = None
        self._actual_names: dict[str, dict[str, str]] = {}  # by directory, then by casefolded name

    @property
    def image_files(self) -> list[ImageFile]:
        """The files that have an image extension or an image signature."""
        return self._scan_result[0]

    @property
    def other_files(self) -> dict[str, FileInfo]:
        """The files that are not images, by path relative to `directory`."""
        return self._scan_result[1]

    @functools.cached_property
    def _scan_result(self) -> tuple[list[ImageFile], dict[str, FileInfo]]:
        image_files: list[ImageFile] = []
        other_files: dict[str, FileInfo] = {}

        def scan_directory(directory: str, prefix: str, ancestor_inodes: tuple[int, ...]) -> None:
            for entry in self.store.list_entries(directory):
                name = entry.name
                if _SYSTEM_FILE_NAME.fullmatch(name):
                    continue
                if entry.is_directory:
                    is_symlink_loop = entry.inode and entry.inode in ancestor_inodes
                    if not is_symlink_loop:
                        inodes = (*ancestor_inodes, entry.inode)
                        scan_directory(entry.path, f"{prefix}{name}/", inodes)
                elif IMAGE_NAME_PATTERN.fullmatch(name) or self._has_image_signature(entry):
                    image_files.append(create_image_file(prefix + name, entry))
                else:
                    other_files[prefix + name] = entry

        root = self.store.stat(self.directory) if self.store.is_local else None
        scan_directory(self.directory, "", (root.inode,) if root else ())
        return image_files, other_files

    def _has_image_signature(self, file_info: FileInfo) -> bool:
        if not file_info.size or _NON_IMAGE_NAME.fullmatch(file_info.name):
            return False
        return bool(detect_image_format(self.store.read_range(file_info, 0, _SIGNATURE_SIZE)))

    def iter_image_names(self) -> Iterator[str]:
        """Yield the relative paths of the images.

        If a local directory has not been scanned yet, this tests only extensions, which is much
        faster than `image_files`.
        """
        if "_scan_result" in vars(self) or not self.store.is_local:
            yield from (file.name for file in self.image_files)
            return
        root = self.store.get_absolute_path(self.directory)
        for directory, subdirectories, file_names in os.walk(root):
            subdirectories[:] = [
                name
                for name in subdirectories
                if name[0] != "." and not _SYSTEM_FILE_NAME.fullmatch(name)
            ]
            prefix = join_path(to_relative_path(directory, root), "").removeprefix("./")
            for name in file_names:
                if name[0] != "." and IMAGE_NAME_PATTERN.fullmatch(name):
                    yield prefix + name

    @functools.cached_property
    def images_by_path_suffix(self) -> dict[str, list[ImageFile]]:
        """The images by each casefolded path suffix: `a/b.jpg`, `b.jpg`, `a/b` and `b`."""
        images = defaultdict(list)
        for file in self.image_files:
            parts = casefold_name(file.name).split("/")
            for start in range(len(parts)):
                suffix = "/".join(parts[start:])
                for key in {suffix, strip_extension(suffix)}:
                    images[key].append(file)
        return dict(images)

    @functools.cached_property
    def image_directory_names(self) -> set[str]:
        """The casefolded names of the directories in the paths of the images."""
        directories = {file.name.rpartition("/")[0] for file in self.image_files}
        return {name for directory in directories for name in casefold_name(directory).split("/")}

    def get_actual_case(self, path: str) -> str:
        """Return the relative `path` of an existing file as a case-insensitive disk spells it."""
        if self._is_case_insensitive is None and path.lower() != path.upper():
            full_path = join_path(self.directory, path)
            self._is_case_insensitive = self.store.is_case_insensitive(full_path)
        if not self._is_case_insensitive or os.path.isabs(path):
            return path
        actual_path = ""
        for part in path.split("/"):
            if actual_path not in self._actual_names:
                names = self.store.list_names(join_path(self.directory, actual_path))
                self._actual_names[actual_path] = {casefold_name(name): name for name in names}
            actual_name = self._actual_names[actual_path].get(casefold_name(part), part)
            actual_path = join_path(actual_path, actual_name)
        return actual_path

    def get_relative_path(self, store: Store, path: str) -> str | None:
        """Return `path` on `store` relative to `directory`, or None if it is outside."""
        root = join_path(self.store.get_real_path(self.directory), "")
        real_path = join_path(store.get_real_path(path), "")
        return real_path.removeprefix(root).rstrip("/") if real_path.startswith(root) else None
