"""Finds image files, and derives classes, splits, masks and captions from the directory layout.

Reading order: `directory_index`, `path_matching`, `class_directories`, `mask_detection`,
`captions`.
"""
