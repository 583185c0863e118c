"""The loops that Numba compiles. They run without the GIL.

A kernel takes arrays and numbers, allocates nothing, checks its own bounds, and reports errors in
its result. Structured arguments are tables: two-dimensional int64 arrays, each with an alias whose
name ends in `Table` and with a constant for each column. Everything that a kernel calls must be in
this package, because a hash of the package's sources validates the cached machine code.

Read `compiler` first. `records` reads and writes TFRecord data, and `images` processes pixels.
`permutation`, `packing` and `statistics` serve shuffling, sequence packing and profiling.
"""
