"""Wall-clock speed against FLOPs over sizes, batches and dtypes; packing; ONNX Runtime; and the time of each call."""

import copy
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnxruntime
import timm
import torch
from torch import nn

import tokenprune as tp
from benchmarks.results import Results
from benchmarks.study import study
from tokenprune.levers.tokens import fit_tokens
from tokenprune.samples import phantoms
from tokenprune.search.timing import count_flops, race, ratio
from tokenprune.vit.selectors import TopK

CPU = torch.device("cpu")
CASES = [
    *(("small", 224, batch, "float32") for batch in (1, 4, 16, 64)),
    *(("small", 224, batch, "bfloat16") for batch in (1, 16, 64)),
    *(("small", 518, 1, "float32"), ("small", 518, 4, "float32"), ("small", 518, 16, "float32")),
    ("small", 518, 4, "bfloat16"),
    *(("small", 1036, 1, "float32"), ("small", 1036, 1, "bfloat16")),
    *(("base", 224, batch, dtype) for dtype in ("float32", "bfloat16") for batch in (1, 16)),
    *(("base", 518, 1, "float32"), ("base", 518, 1, "bfloat16")),
]


@cache
def _pair(width: str, size: int) -> tuple[nn.Module, tp.PrunedViT]:
    """A fixed budget's time does not depend on the weights, so they are random and the fit is on two images."""
    model = timm.create_model(f"vit_{width}_patch14_dinov2", img_size=size, init_values=0.1).eval()
    return model, tp.prune_tokens(model, phantoms(2, size)[0], keep=0.25)


def _case(width: str, size: int, batch: int, dtype: str) -> dict[str, float]:
    model, fast = (copy.deepcopy(m).to(getattr(torch, dtype)) for m in _pair(width, size))
    x = fast.cast(phantoms(batch, size)[0])
    gate = partial(next(iter(fast.gates.values())), fast.embed(x), 1, fast.grid(x))
    times = race([partial(model, x), partial(fast, x), gate], CPU, 3, 2 if batch * size**2 > 10**6 else 4)
    with torch.device("meta"):
        dense, ours = (count_flops(partial(m.to("meta"), x[:1].to("meta"))) for m in (model, fast))
    row = {"speedup": ratio(times), "flop_ratio": dense / ours, "scoring_share": 1 / ratio(times, 2)}
    return row | {"dense_ms": 1e3 * float(times[:, 0].median()) / batch}


def _packed(root: Path) -> dict[str, float]:
    s = study(root, "busi")
    packed, x = fit_tokens(s.calibration(0, False, 2)[:64], 2, epsilon=0.15), s.data.x[256:272]
    chosen = packed.select(x)
    fixed = copy.deepcopy(packed)
    (gate,) = fixed.gates.values()
    gate.selector = TopK(float(chosen.mask.float().mean()))
    times = race([partial(fixed, x), partial(packed, x)], CPU, 0, 7)
    return {"share_of_fixed_speed": ratio(times), "least_k": int(chosen.k.min()), "most_k": int(chosen.k.max())}


def _onnx(root: Path) -> dict[str, float]:
    s = study(root, "busi")
    fast, x, sessions = fit_tokens(s.calibration(0, False, 2)[:64], 2, keep=0.25), s.data.x[256:272], []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the two sessions share the cores
    with tempfile.TemporaryDirectory() as folder:
        for number, model in enumerate((s.model, fast)):
            path = Path(folder, f"{number}.onnx")
            torch.onnx.export(model, (x[:2],), path, input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False)
            sessions.append(onnxruntime.InferenceSession(path, options))
        row = {
            "largest_difference": float(
                (fast(x) - torch.from_numpy(sessions[1].run(None, {"x": x.numpy()})[0])).abs().max()
            )
        }
        for batch in (1, 16):
            calls = [partial(session.run, None, {"x": x[:batch].numpy()}) for session in sessions]
            row[f"speedup_at_batch_{batch}"] = ratio(race(calls, CPU, 2, 5))
    return row


def _calls(root: Path) -> dict[str, Any]:
    """Seconds for each public call on DINOv2-S and 32 scans."""
    s = study(root, "busi")
    model, x, seconds = s.model, s.images()[:32], {}

    def timed(f: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = f(*args, **kwargs)
        seconds[f.__name__] = time.perf_counter() - start
        return result

    timed(tp.remove_heads, model, {3: [5]})
    timed(tp.score_heads, model, x)
    timed(tp.prune_heads, model, x, remove=12)
    timed(tp.prune_blocks, model, x, remove=4)
    fast = timed(tp.prune_tokens, model, x, keep=0.25)
    timed(tp.evaluate, model, fast, x)
    with tempfile.TemporaryDirectory() as folder:
        timed(tp.load, timed(tp.save, fast, folder))
    return seconds


def speed(root: Path, results: Results) -> None:
    for case in CASES:
        results.once(
            "keep 0.25/ViT-{0}, {2} px, batch {3}, {4}".format(case[0][0].upper(), *case), partial(_case, *case)
        )
    for name, measure in {"packed": _packed, "onnx": _onnx, "calls": _calls}.items():
        results.once(name, partial(measure, root))
