"""Columns, each of which holds one key's values for a batch of records.

Read `containers` first: it has the column types, and `indexing` has their offset arithmetic.
`parser` extracts columns from frames, and `encoder` builds frames from columns. `arrow` converts to
and from Apache Arrow, `casting` between dtypes, and `nested` traverses nested batches. `errors` has
the exception for an invalid row.
"""
