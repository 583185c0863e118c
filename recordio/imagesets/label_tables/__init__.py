"""Reads labels from lists and tables, whose rows name an image.

Reading order:
1. `importer`: the entry point, which fills an `ImageSet` from a `MergedTable`.
2. `label_table` and `merged_table`: one table as text columns, and the tables of all splits.
3. `reader`, `typed_rows` and `image_column`: loading a `LabelTable`.
4. `column_roles`: which columns are the label, the captions and the split.
5. `label_parser`, `extra_columns` and `box_table`: converting cells to values.
"""
