"""Builds, reuses and verifies the output indexes of data-dependent stages.

A stage such as filter() must *scan* its input before it knows its own elements: it computes the
input elements, and extracts a row of integers from each, called its *metadata* (the predicate's
result, or a length). From the metadata it builds an *output index*, which maps its output positions
to input positions.

Read `output_index` first. `indexed_stage` chooses the index for each epoch, with the help of
`function_state`, and `scanning_stage` fills it. `result_cache` retains the elements that a scan has
computed, and `retained_memory` estimates their size. `verification` and `determinism` protect
against nondeterministic user functions.
"""
