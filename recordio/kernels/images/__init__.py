"""Kernels that parse image headers, and crop, resize and normalize pixels.

Read `crop_geometry` first: it defines the tables that the other modules share. `image_headers`
plans decoding, `png_filters` decodes PNG scanlines, and `resampling` writes the output pixels.
"""
