"""OpenVINO, which the tests and the benchmark check exported files in. The package itself never imports it."""

import sys
from pathlib import Path

import torch
from torch import Tensor

# OpenVINO sends telemetry on import if this package is there, and does without it otherwise.
sys.modules["openvino_telemetry"] = None


def openvino_outputs(path: Path, x: Tensor, fixed_batch: bool) -> list[Tensor]:
    """A `fixed_batch` lets OpenVINO fuse more operators, so it runs other code."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if fixed_batch:
        model.reshape(list(x.shape))
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    return [torch.from_numpy(output) for output in compiled(x.numpy()).to_tuple()]
