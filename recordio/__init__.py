"""Write, read, validate and repair TFRecord files, without TensorFlow."""

from __future__ import annotations

import importlib
import os

# Imported eagerly, so that its exit handler is registered before those of the program.
from recordio.concurrency import shutdown  # noqa: F401

__version__ = "0.1.0"

_SUBMODULES = ("proto", "ray", "torch")


def _read_stub_exports() -> dict[str, str]:
    """Map each name that `__init__.pyi` exports to the relative name of the module that defines it.

    The stub is the only list of public names. `lazy_loader.attach_stub` does the same, but imports
    `ast`, which makes `import recordio` slower.
    """
    stub = __loader__.get_data(os.path.join(__path__[0], "__init__.pyi")).decode()  # noqa: F821
    exports = {}
    for line in stub.splitlines():
        match line.split():
            case ["from", module_name, "import", name, "as", _] if name not in _SUBMODULES:
                exports[name] = module_name
    return exports


_MODULE_BY_NAME = _read_stub_exports()
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that a command loads only what it needs."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(_MODULE_BY_NAME[name], __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME})
