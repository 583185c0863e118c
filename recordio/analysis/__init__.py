"""Scans a dataset's records to collect statistics and problems, for the commands.

Reading order:

1. `problems`: the bounded collection of errors that a scan reports.
2. `key_stats` and `profiles`: the statistics of one key, one shard and a whole dataset.
3. `profiler`: the scan, which runs one task for each shard.
4. `content_checks`, `duplicates` and `index_checks`: the checks of `validate`.
5. `inspection` and `spec_suggestions`: the report of `inspect`.
6. `visualization`: contact sheets, and that report as text and HTML.
"""
