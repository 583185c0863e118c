"""The data model that all image set readers share.

Reading order: `image_set`, `options`, `class_numbering`, `class_name_files`, `name_patterns`.
"""
