"""The sources of a pipeline's records, which implement `core.source.Source`.

`tfrecord` decodes the frames that `frame_access` reads. The others serve `Dataset.from_arrays`
(`arrays`), `from_npy` (`npy`), `from_files` and `from_lines` (`files`), and `from_images`
(`images`).
"""
