"""Reads object detection annotations.

Read `objects` first. It defines the format-independent annotations that `coco`, `voc` and `yolo`
return, and adds them to an `ImageSet`.
"""
