"""The integration with Numba.

Read `jit`, which has the decorators, and then `intrinsics`, which has the primitive operations.
`lowering` implements those in LLVM IR, and `disk_cache` stores the machine code. Only these last
two modules import Numba, and they are imported when the first kernel is compiled.
"""
