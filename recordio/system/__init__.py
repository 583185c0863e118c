"""All calls that depend on the operating system, except those inside kernels.

Read `posix` first: it documents the names that this package exports, and `win32` implements the
same names. `limits` reports the CPU, memory and file limits of the process, `buffer_pool` reuses
large allocations, and `failures` detects that the program is exiting with an error.

No other package imports `fcntl`, `resource` or `msvcrt`, or tests for attributes of `os`.
"""

import sys

if sys.platform == "win32":
    from recordio.system.win32 import *  # noqa: F403
else:
    from recordio.system.posix import *  # noqa: F403
