"""Decodes, encodes and resizes images. It knows nothing of records or specs.

Read `codec` first: it converts between a file's bytes and pixels, through `jpeg`, `png` or Pillow.
`multiband` reads images with a high bit depth or extra channels. `header` describes a file without
decoding it, and `orientation` applies the EXIF orientation that `exif` reads. `resize` resamples
pixels according to the crop parameters of `geometry`. `errors` has the exceptions.
"""
