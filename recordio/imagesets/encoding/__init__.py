"""Encodes the files of an `ImageSet` as records.

Read `record_builder` first. It stores the image through `transcoder`, and segmentation masks
through `masks`. `pixel_format` infers the spec that reads the stored images.
"""
