"""Reads CSV, workbooks and JSON Lines, for label tables and for `recordio import`.

The separator, the header and the column types are inferred only if they are unambiguous. Otherwise
the error names the key of `TableOptions` that resolves the ambiguity.

Reading order:
1. `options` and `table_file`: the options, and decompressing and decoding a file.
2. `delimited`, `sheets` and `json_lines`: splitting a file into rows.
3. `header_detection` and `type_inference`: column names and column types.
4. `arrow_readers`, `fast_csv` and `nested_columns`: Arrow batches for `recordio import`.
"""
