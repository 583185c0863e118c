"""Matches paths that refer to the same image but are spelled differently.

`ImageMatcher` finds the image for a path in a label file. `SidecarMatcher` does the reverse: it
finds the mask, caption or YOLO label file for an image.
"""

import os
import posixpath
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Callable, Iterable

from recordio.errors import StorageError
from recordio.imagesets.core.image_set import ImageFile, create_image_file
from recordio.imagesets.core.name_patterns import (
    get_parent_names,
    get_stem,
    infer_directory_split,
    is_mask_path,
    is_same_split,
    strip_extension,
)
from recordio.imagesets.files.directory_index import IMAGE_NAME_PATTERN, DirectoryIndex
from recordio.storage.paths import casefold_name, join_path, to_relative_path

# An absolute path, a URL or a path that starts with `../`, possibly from another machine.
_EXTERNAL_PATH = re.compile(r"([a-z]:)?/|[a-z][a-z0-9+]*:/|\.\./")
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]*\Z)")
_UNNORMALIZED_COMPONENT = re.compile(r"(\A|/)\.{0,2}/")
_FLICKR8K_CAPTION_INDEX = re.compile(r"(?<=\.jpg)#\d+\Z")
_MAX_RANKED_CANDIDATES = 64  # more candidates are treated as ambiguous, because ranking is slow


class ImageMatcher:
    """Resolves the image paths in one label file.

    Args:
        index: The image directory.
        relative_label_directory: The label file's directory relative to the image directory, if it
            is inside.
        local_label_directory: The label file's directory, if it and the images are local.
        split: The split that the label file describes, if known.
        is_lenient: Whether the paths may have extra leading directories, as from a labeling tool.
    """

    def __init__(
        self,
        index: DirectoryIndex,
        relative_label_directory: str | None = None,
        local_label_directory: str | None = None,
        split: str | None = None,
        is_lenient: bool = False,
    ) -> None:
        self._index = index
        self._relative_label_directory = relative_label_directory
        self._split = split
        self._is_lenient = is_lenient
        self._base_directories = [index.directory]
        if local_label_directory not in (None, index.directory):
            self._base_directories.append(local_label_directory or ".")
        self._first_path_by_image: dict[str, str] = {}  # of the inexact matches so far

    def resolve_image(self, path: str) -> ImageFile | str:
        """Return the one image that `path` refers to, or a reason such as "is missing"."""
        candidates = self.find_candidates(path)
        if not candidates:
            return "is missing"
        if len(candidates) > 1:
            return f"could be {candidates[0].name!r} or {candidates[1].name!r}"
        file = candidates[0]
        if file.name != path and (self._is_lenient or _EXTERNAL_PATH.match(path.lower())):
            first_path = self._first_path_by_image.setdefault(file.name, path)
            if first_path != path:
                return f"matches only {file.name!r}, which {first_path!r} also matches"
        return file

    def find_exact_match(self, path: str) -> ImageFile | None:
        """Return the file at `path`, relative to the image directory or to the label file."""
        path = path.replace("\\", "/")
        index = self._index
        if not path or "\0" in path:
            return None
        if not index.store.is_local:
            candidates = index.images_by_path_suffix.get(casefold_name(path), ())
            return next((file for file in candidates if file.name == path), None)
        for base in self._base_directories:
            try:
                file_info = index.store.stat(join_path(base, path))
            except StorageError:  # a text cell can exceed the file name length limit
                continue
            if file_info and not file_info.is_directory:
                if (
                    base != index.directory
                    or _UNNORMALIZED_COMPONENT.search(path)
                    or os.path.isabs(path)
                ):
                    path = to_relative_path(file_info.path, index.directory or ".")
                return create_image_file(index.get_actual_case(path), file_info)
        return None

    def find_candidates(self, path: str) -> list[ImageFile]:
        """Return the best matches for `path`.

        The path may differ in case, omit the extension or leading directories, or be a path or URL
        on another machine.
        """
        if file := self.find_exact_match(path):
            return [file]
        path = _FLICKR8K_CAPTION_INDEX.sub("", path).replace("\\", "/")
        key = casefold_name(posixpath.normpath(path))
        if self._relative_label_directory:
            full_key = f"{casefold_name(self._relative_label_directory)}/{key}"
            if candidates := self._find_by_full_path(full_key):
                return self._select_best_candidates(candidates)
        candidates = self._index.images_by_path_suffix.get(key) or self._find_by_longest_suffix(key)
        if not candidates and _EXTERNAL_PATH.match(key):
            # Drop a URL's query, except for the path in Label Studio's `?d=` parameter.
            key = casefold_name(urllib.parse.unquote(re.sub(r"\?d=|\?.*", "", key)))
            candidates = self._find_by_longest_suffix(key)
        if not candidates and (self._is_lenient or _EXTERNAL_PATH.match(key)):
            original_key = _LABEL_STUDIO_UPLOAD_PREFIX.sub("", key)
            candidates = self._find_by_longest_suffix(f"/{original_key}")
        if len(candidates) > 1:
            full_matches = [file for file in candidates if _has_full_path(file, key)]
            candidates = self._select_best_candidates(full_matches or candidates)
        return candidates

    def _find_by_full_path(self, key: str) -> list[ImageFile]:
        candidates = self._index.images_by_path_suffix.get(key, ())
        return [file for file in candidates if _has_full_path(file, key)]

    def _find_by_longest_suffix(self, key: str) -> list[ImageFile]:
        """Return the images that match the casefolded path `key` without its first directories."""
        parts = key.split("/")
        root_name = casefold_name(posixpath.basename(self._index.directory.rstrip("/")))
        for start in range(1, len(parts)):
            suffix = "/".join(parts[start:])
            candidates = self._index.images_by_path_suffix.get(suffix)
            if not candidates:
                continue
            full_matches = self._find_by_full_path(suffix)
            dropped_name = parts[start - 1]
            # A missing `dog/1.jpg` must not match `cat/1.jpg`.
            if (
                not full_matches
                and dropped_name
                and dropped_name in self._index.image_directory_names
            ):
                return []
            suffix_has_directory = start < len(parts) - 1
            is_reliable = full_matches and (suffix_has_directory or dropped_name == root_name)
            if is_reliable or self._is_lenient or _EXTERNAL_PATH.match(key):
                return full_matches or candidates
            return []
        return []

    def _select_best_candidates(self, candidates: list[ImageFile]) -> list[ImageFile]:
        """Prefer the images nearest to the label file, then those in its split, then non-masks."""
        if len(candidates) > _MAX_RANKED_CANDIDATES:
            return candidates
        label_directories = (self._relative_label_directory or "").split("/")

        def score_candidate(file: ImageFile) -> tuple[int, bool, bool]:
            directories = get_parent_names(file.name)
            common_count = len(os.path.commonprefix([label_directories, directories]))
            is_in_split = any(
                is_same_split(infer_directory_split(name), self._split) for name in directories
            )
            return common_count, is_in_split, not is_mask_path(file.name)

        scores = list(map(score_candidate, candidates))
        best_score = max(scores)
        return [file for file, score in zip(candidates, scores, strict=True) if score == best_score]


def _has_full_path(file: ImageFile, key: str) -> bool:
    """Return whether `key` is the whole casefolded path of `file`, with or without extension."""
    path = file.name if IMAGE_NAME_PATTERN.fullmatch(key) else strip_extension(file.name)
    return key == casefold_name(path)


def _get_casefolded_stem(path: str) -> str:
    return casefold_name(get_stem(path))


class SidecarMatcher:
    """Finds each image's mask, caption or label file among `paths`.

    A sidecar file has the same `get_key` result as its image, or is named after the image's full
    file name. Among several, the one that shares the most directory names is chosen.
    """

    def __init__(
        self, paths: Iterable[str], get_key: Callable[[str], str] = _get_casefolded_stem
    ) -> None:
        self._get_key = get_key
        self._paths_by_key: dict[str, list[str]] = defaultdict(list)
        self._paths_by_directory_and_key: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path in paths:
            key = get_key(path)
            self._paths_by_key[key].append(path)
            for directory in set(get_parent_names(path)):
                self._paths_by_directory_and_key[directory, key].append(path)

    def match_images(self, image_paths: Iterable[str]) -> list[list[str]]:
        """Return the best sidecar paths for each image. More than one means an ambiguous match.

        A sidecar that matches several images is assigned only to the nearest one.
        """
        image_paths = list(image_paths)
        matches = list(map(self._find_candidates, image_paths))
        image_indices_by_sidecar: dict[str, list[int]] = defaultdict(list)
        for index, candidates in enumerate(matches):
            if len(candidates) == 1:
                image_indices_by_sidecar[candidates[0]].append(index)
        for sidecar_path, indices in image_indices_by_sidecar.items():
            if len({image_paths[i] for i in indices}) == 1:
                continue
            scores = {i: _count_common_directories(sidecar_path, image_paths[i]) for i in indices}
            best_score = max(scores.values())
            # Images that differ only in their extension may share a sidecar.
            nearest = {strip_extension(image_paths[i]) for i in indices if scores[i] == best_score}
            for index in indices:
                if scores[index] < best_score or len(nearest) > 1:
                    matches[index] = []
        return matches

    def _find_candidates(self, image_path: str) -> list[str]:
        key = self._get_key(image_path)
        candidates = self._paths_by_key.get(key)
        if not candidates:  # try `a.jpg.txt` for `a.jpg`
            candidates = self._paths_by_key.get(casefold_name(image_path.rpartition("/")[2]), [])
        if len(candidates) > _MAX_RANKED_CANDIDATES:  # a frame number in every video's directory
            subsets = (
                self._paths_by_directory_and_key.get((directory, key))
                for directory in get_parent_names(image_path)
            )
            candidates = min(filter(None, subsets), key=len, default=candidates)
            if len(candidates) > _MAX_RANKED_CANDIDATES:
                return candidates
        if image_split := _infer_innermost_split(image_path):
            candidates = [
                path
                for path in candidates
                if is_same_split(image_split, _infer_innermost_split(path) or image_split)
            ]
        scores = [_count_common_directories(image_path, path) for path in candidates]
        best_score = max(scores, default=0)
        return [path for path, score in zip(candidates, scores, strict=True) if score == best_score]


def _infer_innermost_split(path: str) -> str | None:
    return next(filter(None, map(infer_directory_split, reversed(get_parent_names(path)))), None)


def _count_common_directories(first_path: str, second_path: str) -> int:
    return len(set(get_parent_names(first_path)).intersection(get_parent_names(second_path)))
