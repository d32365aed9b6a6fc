"""Work on files: `embed` beside the bare model, growth with the number of files, and each command's time."""

import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pydicom
import torch
from PIL import Image
from pydicom.data import get_testdata_file

import tokenprune as tp
from benchmarks.datasets import image_files
from benchmarks.results import Results
from benchmarks.study import DINOV2, study
from tokenprune.kernels import quick_products
from tokenprune.levers.tokens import fit_tokens
from tokenprune.search.timing import race, ratio

PEAK = "; print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
FIT = (
    "import sys, tokenprune as tp, tokenprune.vit.hub as hub;"
    f"tp.prune_tokens(hub.open_model({DINOV2!r}, (224, 224)), sys.argv[1], keep=0.25)"
)
COMMAND = "from tokenprune.tools.cli import main; assert main() == 0"


def _fill(folder: Path, jpegs: list[Path], count: int, dicom: bool = False) -> Path:
    """`count` copies of the JPEGs, or the same scans as 512 × 512 12-bit DICOMs."""
    folder.mkdir()
    template = pydicom.dcmread(get_testdata_file("MR_small.dcm"))
    for number, jpeg in enumerate(islice(cycle(jpegs), count)):
        if dicom:
            pixels = np.array(Image.open(jpeg).convert("L").resize((512, 512)), dtype=np.uint16) * 16
            template.set_pixel_data(pixels, "MONOCHROME2", 12)
            template.save_as(folder / f"{number}.dcm")
        else:
            shutil.copy(jpeg, folder / f"{number}.jpg")
    return folder


def _rate(fast: tp.PrunedViT, folder: Path) -> dict[str, float]:
    files = sorted(folder.iterdir())
    batches = torch.cat([fast.preprocess.load(file) for file in files]).split(16)

    def embed() -> None:
        with tempfile.TemporaryDirectory() as out:
            tp.embed(fast, folder, out, progress=False)

    @quick_products()  # as in embed
    def bare() -> None:
        for x in batches:
            fast(x)

    calls = [bare, embed, lambda: [fast.preprocess.load(file) for file in files]]
    times = race(calls, torch.device("cpu"), 0, 3)
    model, whole, decode = (1e3 * times.quantile(0.5, dim=0) / len(files)).tolist()
    return {"share_of_bare_speed": ratio(times), "model_ms": model, "embed_ms": whole, "decode_ms": decode}


def _process(script: str, *arguments: object) -> dict[str, float]:
    start = time.perf_counter()
    out = subprocess.run([sys.executable, "-c", script + PEAK, *map(str, arguments)], capture_output=True, check=True)
    return {"seconds": time.perf_counter() - start, "peak_mb": int(out.stdout.split()[-1]) / 1024}


def throughput(root: Path, results: Results) -> None:
    s, jpegs = study(root, "brisc"), image_files(root / "brisc2025/segmentation_task/train/images")
    fast = fit_tokens(s.calibration(0, False, 2)[:32], 2, keep=0.25)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        for kind in ("JPEG", "DICOM"):
            results.once(f"rate/{kind}", lambda kind=kind: _rate(fast, _fill(home / kind, jpegs, 192, kind == "DICOM")))
        # The smaller the model, the more a leak would show.
        tp.save(tp.prune_blocks(s.model, s.images()[:8], remove=11), home / "model")
        for count in (500, 5000):
            folder = _fill(home / str(count), jpegs, count)
            results.once(f"scale/fit/{count}", partial(_process, FIT, folder))
            results.once(
                f"scale/embed/{count}",
                partial(_process, COMMAND, "embed", home / "model", folder, "--out", f"{folder}-out"),
            )


def commands(root: Path, results: Results) -> None:
    """Each command as a whole process, on few files and on many."""
    jpegs = image_files(root / "brisc2025/segmentation_task/train/images")
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "plan.json").write_text('{"3": [5]}', encoding="utf-8")
        few, many, fast = _fill(home / "few", jpegs, 8), _fill(home / "many", jpegs, 256), home / "fast"
        lines = {
            "compress/8": ["compress", DINOV2, few, "--speedup", 3, "--size", 224, "--out", fast],
            "heads/0": ["heads", DINOV2, "--plan", home / "plan.json", "--out", home / "small"],
            "show/1": ["show", fast, few / "0.jpg", "--out", home / "kept.png"],
        }
        for count, folder in ((8, few), (256, many)):
            lines[f"embed/{count}"] = ["embed", fast, folder, "--out", f"{folder}-out"]
            lines[f"evaluate/{count}"] = ["evaluate", fast, folder]
        # The later commands need what the first one writes, so these are one row.
        results.once("commands", lambda: {name: _process(COMMAND, *line) for name, line in lines.items()})
