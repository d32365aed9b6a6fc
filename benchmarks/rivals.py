"""What else could make a whole segmenter faster. Each rival gets the images that `compress` gets."""

import copy
import tempfile
import time
from pathlib import Path

import onnxruntime
import timm
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from benchmarks.baselines import Random
from benchmarks.segmenter import Segmenter, random_view, segmentation_loss
from tokenprune.fit.calibration import Calibration
from tokenprune.fit.operating_point import keep_operating_point
from tokenprune.fit.readout import fit_readout, infidelity, student_of
from tokenprune.fit.tuning import train_briefly
from tokenprune.kernels import quick_products
from tokenprune.search.job import HELD_BACK
from tokenprune.theory.ridge import schedule
from tokenprune.vit.gates import Gate
from tokenprune.vit.trunk import Prunable


def finished(student: Prunable, calibration: Calibration, train: bool) -> nn.Module:
    """`student` after the last steps of `compress`: the read-out, training if it helps, and the operating point."""
    fitted, held = calibration.split(HELD_BACK)
    candidates = [fit_readout(student, fitted, start=0)]
    if train:
        candidates.append(train_briefly(student, fitted))
    best = min(candidates, key=lambda candidate: infidelity(candidate, held))
    others = fitted.thinned(len(held))
    return keep_operating_point(best, others.showing(others.x.flip(-1)), held).eval().for_user()


def random_tokens(chosen: Prunable, calibration: Calibration) -> nn.Module:
    """The blocks that `compress` chose, on as many patches drawn at random."""
    gates = {block: Gate(Random(), gate.selector) for block, gate in chosen.live_gates().items()}
    return finished(student_of(chosen, gates), calibration.taught_by(chosen), train=True)


class SmallerInput(nn.Module):
    """The ViT on a smaller image. Its feature maps are resized back for the decoder."""

    def __init__(self, segmenter: Segmenter, side: int) -> None:
        super().__init__()
        self.segmenter, self.side, self.grid = copy.deepcopy(segmenter), side, segmenter.vit.patch_embed.grid_size
        self.segmenter.vit.set_input_size(img_size=(side, side))

    def forward(self, x: Tensor) -> Tensor:
        maps = self.segmenter.maps(F.interpolate(x, self.side, mode="bilinear", antialias=True))
        return self.segmenter.decoder([F.interpolate(each, self.grid, mode="bilinear") for each in maps], x.shape[2:])


class Int8(nn.Module):
    """The dense pipeline in ONNX Runtime, with its matrix products quantised dynamically."""

    def __init__(self, segmenter: Segmenter, x: Tensor) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it shares the cores with PyTorch
        with tempfile.TemporaryDirectory() as folder:
            exact, rounded = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
            torch.onnx.export(segmenter, (x[:2],), exact, dynamo=False, **axes)
            quantize_dynamic(exact, rounded, op_types_to_quantize=["MatMul"], per_channel=True)
            self.session = onnxruntime.InferenceSession(rounded, options)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"x": x.numpy()})[0])


class SmallCnn(nn.Module):
    """MobileNetV3 up to stride 16, on a half-size image. Three of its feature maps are projected and summed."""

    SIDE, CHANNELS = 112, 16

    def __init__(self, outputs: int) -> None:
        super().__init__()
        options = {"pretrained": True, "features_only": True, "out_indices": (1, 2, 3)}
        self.encoder = timm.create_model("mobilenetv3_large_100.ra_in1k", **options)
        self.encoder.blocks = self.encoder.blocks[:5]  # the later stages feed none of those maps
        self.project = nn.ModuleList(nn.Conv2d(each, self.CHANNELS, 1) for each in self.encoder.feature_info.channels())
        self.out = nn.Conv2d(self.CHANNELS, outputs, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        small = F.interpolate(x, self.SIDE, mode="area").contiguous(memory_format=torch.channels_last)
        maps = [project(each) for project, each in zip(self.project, self.encoder(small), strict=True)]
        summed = sum(F.interpolate(each, maps[0].shape[2:], mode="bilinear") for each in maps)
        return F.interpolate(self.out(F.relu(summed)), x.shape[2:], mode="bilinear")


def taught_cnn(segmenter: Segmenter, x: Tensor, seconds: float) -> SmallCnn:
    """The teacher runs once. Each step then warps 16 scans together with its soft masks."""
    torch.manual_seed(0)
    start = time.perf_counter()
    with quick_products():
        logits = torch.cat([segmenter(batch) for batch in x.split(16)])
    chances = (F.pad(logits, (0, 0, 0, 0, 1, 0)) if logits.shape[1] == 1 else logits).softmax(1)
    student = SmallCnn(logits.shape[1]).train()
    x, chances = (F.interpolate(each, student.SIDE, mode="area") for each in (x, chances))
    optimiser = torch.optim.AdamW(student.parameters(), fused=True)
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        rows = torch.randint(len(x), (16,))
        view, target = random_view(x[rows], chances[rows], "bilinear")
        optimiser.param_groups[0]["lr"] = 3e-3 * schedule(progress)
        with torch.enable_grad():
            segmentation_loss(student(view), target).backward()
        optimiser.step()
        optimiser.zero_grad()
    return student.eval()
