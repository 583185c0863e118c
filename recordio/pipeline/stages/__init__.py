"""The stages that map positions to their input without reading it, and the jobs that they plan.

`core.stage` defines their interface. Read `slicing` first, which has the simplest stages, and then
`interleave`, the first stage of every pipeline. `shuffle`, `sample` and `repeat` also only map
positions, while `map` and `batch` plan jobs that change the elements. `concatenate`, `mix` and
`zip` have several inputs. `split` and `collate` support `Dataset.split` and the PyTorch loader.
"""
