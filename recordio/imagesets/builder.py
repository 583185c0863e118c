"""Builds an `ImageSet` by passing each label input to the reader for its format."""

import posixpath

from recordio.errors import DataError, UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imagesets.annotations import yolo
from recordio.imagesets.annotations.coco import extract_caption_rows, read_coco
from recordio.imagesets.annotations.objects import AnnotationSet, ImageAnnotation, add_annotations
from recordio.imagesets.annotations.voc import read_voc
from recordio.imagesets.core.class_name_files import read_class_names
from recordio.imagesets.core.image_set import (
    SEGMENTATION_MASK_KEY,
    ImageFile,
    ImageProblem,
    ImageSet,
)
from recordio.imagesets.core.name_patterns import infer_directory_split, infer_file_split
from recordio.imagesets.core.options import LabelOptions
from recordio.imagesets.encoding.masks import add_masks
from recordio.imagesets.files.captions import add_captions
from recordio.imagesets.files.class_directories import load_directory_layout
from recordio.imagesets.files.directory_index import DirectoryIndex
from recordio.imagesets.files.mask_detection import (
    describe_mask_location,
    detect_masks,
    has_class_directories,
    is_in_mask_directory,
    list_masks,
)
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.imagesets.label_detection import (
    LabelInput,
    are_mostly_numeric,
    are_yolo_label_files,
    detect_label_inputs,
    find_files_by_extension,
    find_files_by_name,
    find_metadata_files,
    match_text_files,
)
from recordio.imagesets.label_tables.image_column import select_image_column
from recordio.imagesets.label_tables.importer import load_label_table
from recordio.imagesets.label_tables.label_table import LabelTable
from recordio.imagesets.label_tables.merged_table import MergedTable, TablePart
from recordio.imagesets.label_tables.reader import read_label_table
from recordio.imagesets.label_tables.typed_rows import (
    convert_data_frame,
    convert_rows,
    read_parquet_table,
)
from recordio.storage.json_files import parse_json
from recordio.storage.paths import redact_url, split_path
from recordio.tables.json_lines import iter_json_rows
from recordio.tables.sheets import get_layout_options
from recordio.tables.table_file import TableFile
from recordio.types import Json

_LABEL_FILE_EXTENSIONS = (".csv", ".tsv", ".txt", ".xml", ".json", ".jsonl", ".xlsx")


class ImageSetBuilder:
    """Builds one `ImageSet` from the images in `index`. Call `build_image_set` only once.

    `class_names` is the resolved `classes` option. `load_image_set` describes `infer_splits` and
    `require_boxes`.

    Attributes:
        used_options: The names of the options that have had an effect.
    """

    def __init__(
        self,
        index: DirectoryIndex,
        options: LabelOptions,
        class_names: list[str] | None,
        infer_splits: bool,
        require_boxes: bool | None,
    ) -> None:
        self._index = index
        self._options = options
        self._class_names = class_names
        self._infer_splits = infer_splits
        self._require_boxes = require_boxes
        self._decimal = options.get("decimal")
        self._images = ImageSet(index.store, index.directory, [])
        # Tables and annotations are collected from all inputs before they are added to the images.
        self._table_parts: list[TablePart] = []
        self._annotations: AnnotationSet | None = None
        self.used_options = {"labels", "classes", "masks"}

    def build_image_set(self, label_inputs: list[LabelInput]) -> ImageSet:
        """Return the images that `label_inputs` describe, or detect the labels if it is empty."""
        images = self._images
        if not label_inputs:
            self._load_image_directory()
            return images
        self._load_label_inputs(label_inputs)
        masks_option = self._options.get("masks")
        if masks_option not in (None, "none") and SEGMENTATION_MASK_KEY not in images.columns:
            add_masks(images, list_masks(self._index, masks_option), redact_url(str(masks_option)))
        return images

    def _load_image_directory(self) -> None:
        """Load the labels that the image directory contains, or else its class directories."""
        index = self._index
        if not index.image_files:
            raise self._build_no_images_error()
        masks_option = self._options.get("masks")
        class_depth = self._options.get("class_depth")
        is_detection_enabled = not class_depth and not self._options.get("no_label")
        masks = []
        if masks_option is None and is_detection_enabled:
            masks = detect_masks(index.image_files)
        elif masks_option not in (None, "none"):
            masks = list_masks(index, masks_option)
        mask_names = {mask.name for mask in masks}
        files = [
            file
            for file in index.image_files
            if file.name not in mask_names and not (masks and is_in_mask_directory(file))
        ]

        # Class directories take precedence over label files, except for a YOLO configuration.
        has_yolo_config = bool(find_files_by_name(index, "data.yaml"))
        use_directories = has_class_directories(files) and not has_yolo_config
        candidates = {}
        if is_detection_enabled and masks_option in (None, "none") and not use_directories:
            candidates = detect_label_inputs(index, files)
        choices = list(candidates)
        if masks and masks_option is None:
            choices.append(format_option("masks", describe_mask_location(masks, index)))
        if len(choices) > 1:
            raise UsageError(
                f"{escape_unprintable(redact_url(index.directory))} contains labels in several "
                f"formats. Pass one or more of: {format_name_list(choices)}."
            )
        if candidates:
            self._load_label_inputs(candidates[choices[0]])
            return

        self._load_directory_layout(files, use_classes=not masks or bool(class_depth))
        if masks:
            add_masks(self._images, masks, describe_mask_location(masks, index))
        if index.other_files:
            note = f"Ignored files that are not images: {format_name_list(index.other_files, 3)}."
            if find_files_by_extension(index, *_LABEL_FILE_EXTENSIONS):
                note += f" If they contain labels, pass {format_option('labels')}."
            self._images.notes.append(note)

    def _build_no_images_error(self) -> DataError:
        index = self._index
        names = list(index.other_files) or [
            f"{entry.name}/" for entry in index.store.list_entries(index.directory)
        ]
        return DataError(
            "No images were found in the directory or its subdirectories. It contains "
            f"{format_name_list(names)}.",
            redact_url(index.directory),
            kind="empty",
        )

    def _load_directory_layout(self, files: list[ImageFile], use_classes: bool = True) -> None:
        self.used_options |= {"class_depth", "no_label"}
        load_directory_layout(
            self._images,
            files,
            self._options.get("class_depth"),
            use_classes=use_classes and not self._options.get("no_label"),
            has_classes_option=bool(self._class_names),
        )

    def _load_label_inputs(self, label_inputs: list[LabelInput]) -> None:
        images = self._images
        for split, source in label_inputs:
            if not isinstance(source, TableFile):
                table = convert_data_frame(source, self._decimal)
                self._add_table(table, ImageMatcher(self._index, split=split), split)
            elif source.file_info.is_directory:
                self._read_label_directory(source, split)
            else:
                self._read_label_file(source, split)
        if self._table_parts:
            self.used_options.add("image_column")
        if self._table_parts and self._annotations:
            self._select_listed_annotations(self._annotations)
        else:
            self._check_inputs_have_splits(label_inputs)
        if self._annotations:
            include_masks = self._options.get("masks") != "none"
            add_annotations(images, self._annotations, include_masks)
        elif self._table_parts:
            merged_table = MergedTable(self._table_parts, self._options)
            load_label_table(images, merged_table, self._infer_splits, self._require_boxes)
            self.used_options |= merged_table.used_options
        if any(label_input.split for label_input in label_inputs):
            images.detected_format["splits"] = "label files"
        images.detected_format["files"] = [label_input.display_path for label_input in label_inputs]

    def _check_inputs_have_splits(self, label_inputs: list[LabelInput]) -> None:
        """Raise if one of several inputs has no split, unless all were detected and have none."""
        unassigned = [label_input for label_input in label_inputs if not label_input.split]
        if len(label_inputs) < 2 or not unassigned:
            return
        if self._options.get("labels") is not None or len(unassigned) < len(label_inputs):
            raise UsageError(
                f"The split of {escape_unprintable(unassigned[0].display_path)} is unknown. Pass "
                f"it in {format_option('labels')} with a prefix, as in train=FILE or val=FILE."
            )

    def _select_listed_annotations(self, annotations: AnnotationSet) -> None:
        """Keep the annotated images that the tables list, as in Pascal VOC's `ImageSets` files."""
        table = MergedTable(self._table_parts, self._options)
        if table.columns:
            raise _build_mixed_formats_error(annotations.format_name, "a label table")
        annotation_by_name = {image.file.name: image for image in annotations.images}
        annotations.images = []
        for file in filter(None, table.resolve_images(self._images)):
            if file.name in annotation_by_name:
                annotations.images.append(annotation_by_name[file.name]._replace(file=file))
            else:
                problem = ImageProblem(file.name, "is listed, but has no annotation.")
                self._images.problems.append(problem)

    def _create_matcher(
        self, label_file: TableFile, split: str | None, is_lenient: bool = False
    ) -> ImageMatcher:
        index = self._index
        directory, _ = split_path(label_file.file_info.path)
        are_both_local = label_file.store.is_local and index.store.is_local
        return ImageMatcher(
            index,
            relative_label_directory=index.get_relative_path(label_file.store, directory),
            local_label_directory=directory if are_both_local else None,
            split=split or infer_file_split(label_file.display_path),
            is_lenient=is_lenient,
        )

    def _add_table(self, table: LabelTable, matcher: ImageMatcher, split: str | None) -> None:
        select_image_column(table, matcher, self._options)
        self._table_parts.append(TablePart(table, matcher, split))

    def _get_annotation_set(self, format_name: str) -> AnnotationSet:
        """Return the annotations so far. Raise if they have another format than `format_name`."""
        if self._annotations is None:
            self._annotations = AnnotationSet(format_name)
        if self._annotations.format_name != format_name:
            raise _build_mixed_formats_error(self._annotations.format_name, format_name)
        return self._annotations

    def _read_label_file(self, file: TableFile, split: str | None) -> None:
        if file.has_extension(".xml"):
            self._read_voc([file], split)
        elif file.has_extension(".yaml", ".yml"):
            self._read_yolo(self._index, file, split)
        elif file.has_extension(".json"):
            self._read_json(file, split)
        elif file.has_extension(".jsonl", ".ndjson"):
            table = convert_rows(iter_json_rows(file), file.display_path, "Line", self._decimal)
            self._add_table(table, self._create_matcher(file, split), split)
        elif file.has_extension(".parquet"):
            table = read_parquet_table(file, self._decimal)
            self._add_table(table, self._create_matcher(file, split), split)
        else:
            matcher = self._create_matcher(file, split)
            table = read_label_table(file, matcher, self._options)
            self._table_parts.append(TablePart(table, matcher, split))
            self.used_options |= get_layout_options(file)

    def _read_label_directory(self, directory: TableFile, split: str | None) -> None:
        """Read a directory of Pascal VOC files, metadata files, YOLO labels or captions."""
        index = self._index
        path = directory.file_info.path
        is_image_directory = index.get_relative_path(directory.store, path) == ""
        label_index = index if is_image_directory else DirectoryIndex(directory.store, path)
        if xml_files := find_files_by_extension(label_index, ".xml"):
            self._read_voc(list(xml_files.values()), split)
            return
        if metadata_files := find_metadata_files(label_index):
            for directory_split, file in metadata_files:
                self._read_label_file(file, split or directory_split)
            return
        text_files = match_text_files(label_index, index, index.image_files)
        if not text_files:
            message = (
                "The directory has no Pascal VOC .xml files, and no .txt files that are named like "
                "the images."
            )
            if label_index.image_files:
                message += f" If it contains masks, pass it as {format_option('masks')}."
            raise DataError(message, directory.display_path, kind="labels")
        if are_yolo_label_files(text_files.values()):
            self._read_yolo(label_index, None, split)
        elif are_mostly_numeric(text_files.values()):
            raise DataError(
                "The file contains mostly numbers, so it is not a caption, but it is not in YOLO "
                "format either. Pass the boxes as a table with one row for each box, or pass "
                f"{format_option('no_label', True)}.",
                next(iter(text_files.values())).display_path,
                kind="labels",
            )
        else:
            self._load_directory_layout(index.image_files)
            add_captions(self._images, text_files)

    def _read_json(self, file: TableFile, split: str | None) -> None:
        """Read a JSON list of rows, a COCO captions file or a COCO detection file."""
        path = file.display_path
        text = file.read_text()
        try:
            content: Json = parse_json(text)
        except ValueError as error:
            raise DataError(f"The file isn't valid JSON: {error}.", path, kind="labels") from None
        matcher = self._create_matcher(file, split, is_lenient=True)
        rows = content if isinstance(content, list) else extract_caption_rows(content, path)
        if rows is not None:
            self._add_table(
                convert_rows(enumerate(rows), path, "Row", self._decimal), matcher, split
            )
            return
        annotation_set = self._get_annotation_set("COCO")
        self.used_options.add("box_format")
        box_format = self._options.get("box_format")
        annotations = read_coco(self._images, annotation_set, content, path, matcher, box_format)
        annotation_set.images += _assign_split(annotations, split)

    def _read_voc(self, files: list[TableFile], split: str | None) -> None:
        matchers: dict[str, ImageMatcher] = {}  # by directory

        def get_matcher(file: TableFile) -> ImageMatcher:
            directory, _ = split_path(file.file_info.path)
            if directory not in matchers:
                likely_split = split or infer_directory_split(posixpath.basename(directory))
                matchers[directory] = self._create_matcher(file, likely_split, is_lenient=True)
            return matchers[directory]

        annotation_set = self._get_annotation_set("Pascal VOC")
        annotations = read_voc(self._images, annotation_set, files, get_matcher)
        annotation_set.images += _assign_split(annotations, split)

    def _read_yolo(
        self, label_index: DirectoryIndex, config_file: TableFile | None, split: str | None
    ) -> None:
        images = self._images
        index = self._index
        class_files = [
            file
            for name in yolo.CLASS_FILE_NAMES
            for file in find_files_by_name(label_index, name) + find_files_by_name(index, name)
        ]
        class_names = yolo.read_config_class_names(config_file) if config_file else None
        if not class_names:
            class_names = read_class_names(class_files[0]) if class_files else self._class_names
        files = yolo.list_config_images(images, index, config_file) if config_file else []
        if config_file and files:
            images.detected_format["splits"] = posixpath.basename(config_file.display_path)
        label_files = match_text_files(label_index, index, index.image_files)
        if not label_files:
            message = "No image has a .txt label file with the same stem."
            raise DataError(message, redact_url(label_index.directory), kind="labels")
        if not files:
            # With `split`, an image without a label file may be in another split, so omit it.
            files = [file for file in index.image_files if not split or file.name in label_files]
        self._report_unmatched_yolo_files(label_index, [*label_files.values(), *class_files])
        annotation_set = self._get_annotation_set("YOLO")
        pairs = [(file, label_files.get(file.name)) for file in files]
        annotations = yolo.read_yolo(images, annotation_set, pairs, class_names, config_file)
        annotation_set.images += _assign_split(annotations, split)

    def _report_unmatched_yolo_files(
        self, label_index: DirectoryIndex, used_files: list[TableFile]
    ) -> None:
        """Add a problem for each unused YOLO label file in the directories of `used_files`."""
        used_paths = {file.display_path for file in used_files}
        directories = {split_path(path)[0] for path in used_paths}
        for file in find_files_by_extension(label_index, ".txt").values():
            path = file.display_path
            is_unmatched = path not in used_paths and split_path(path)[0] in directories
            if is_unmatched and yolo.is_label_file(file):
                problem = ImageProblem(path, "contains labels, but no image has the same stem.")
                self._images.problems.append(problem)


def _assign_split(annotations: list[ImageAnnotation], split: str | None) -> list[ImageAnnotation]:
    if not split:
        return annotations
    return [image._replace(file=image.file._replace(split=split)) for image in annotations]


def _build_mixed_formats_error(first_format: str, second_format: str) -> UsageError:
    return UsageError(
        f"{format_option('labels')} must have the same format for all splits; got {first_format} "
        f"and {second_format}."
    )
