"""Loads image files with their labels, and converts them to records.

Every input format becomes an `ImageSet`: a table of image files with typed columns. A reader infers
the format only if it is unambiguous, and reports the result in `ImageSet.detected_format`.
Otherwise its error names the key of `LabelOptions` that resolves the ambiguity.

Reading order:
1. `core`: `ImageSet`, the options, and class numbering.
2. `loader`: the entry point, `load_image_set`.
3. `builder` and `label_detection`: selecting the reader, and finding labels among the images.
4. `files`, `annotations` and `label_tables`: the readers.
5. `encoding`: converts each row of an `ImageSet` to a record.
"""
