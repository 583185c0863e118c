"""The specs for images, masks and boxes, and the decoding that transforms them together.

Read `joint_transform` first: it applies one crop and flip to an image and to all features that are
aligned with it. `image_column` decodes and resamples one key's images, with `batch_decoder` for the
common formats. `image`, `mask` and `boxes` have the specs, and `base` their base class. `deferred`
has the images whose decoding is postponed.
"""
