"""Visualizes datasets: contact sheets of images, and the report of `inspect`.

Reading order:

1. `contact_sheet`: draws one tile, and arranges tiles on a sheet.
2. `rows`: finds the images, masks, boxes and labels of one decoded record.
3. `batch_tiles` and `shard_tiles`: get those records from a dataset or batch, and from shards.
4. `text_report` and `html_report`: the report of `inspect`, for the terminal and as a page.
"""
