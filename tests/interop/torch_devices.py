"""The devices on which the tests of decode="device" run."""

import pytest
import torch

_needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=_needs_gpu)]
