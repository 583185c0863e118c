"""File access on local disks and behind URLs. This package knows nothing about records.

Reading order:

1. `store` defines `FileInfo` and `Store`, whose files are the classes of `file_objects`.
2. `resolver` selects the store for a path. `remote` is the base class for URLs, and
   `object_stores`, `http` and `huggingface` adapt it to each backend.
3. A writer creates its files in a `staging` directory, and `journal` renames them atomically under
   `locks`. A reader lists the committed files through `snapshot`.

`paths`, `json_files` and `disk_cache` are utilities.
"""
