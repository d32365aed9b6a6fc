"""The device checks, where there is a GPU. CI runs them on the CPU as part of `benchmarks.gpu`."""

import pytest
import torch

from benchmarks.device_checks import CHECKS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("check", CHECKS)
@torch.no_grad()
def test_on_cuda(check):
    check("cuda")
