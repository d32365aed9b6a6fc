"""The device checks and the timings of every feature, offline, on random weights: `python -m benchmarks.gpu`.

It needs the package alone. It starts nothing new after eight minutes, and a second run measures what is left.
"""

import argparse
import bisect
import math
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

import tokenprune as tp
from benchmarks.device_checks import CHECKS
from benchmarks.plain_loop import plain_loop, rankme_of
from benchmarks.results import FOLDER, Results
from benchmarks.tome import ToMe
from tokenprune.cnn.pretrained import PRETRAINED
from tokenprune.cnn.specialist import Form
from tokenprune.levers.specialist import finished
from tokenprune.samples import phantoms
from tokenprune.search.contest import DEEP
from tokenprune.search.timing import count_flops, race, ratio

Row = dict[str, Any]
Shape = tuple[str, int, int]  # the width of the ViT, the size of an image, and the batch
SPECIALIST_SIDE = 96  # about what 100× over a DINOv2-S segmenter allows on a CPU


def graphed(model: nn.Module, x: Tensor) -> Callable[[], object]:
    """`model(x)` as the replay of a CUDA graph; on a CPU, the plain call."""
    if not x.is_cuda:
        return partial(model, x)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            model(x)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(x)
    return lambda: (graph.replay(), model, output)  # the graph's memory must stay alive


def tome_within(model: nn.Module, x: Tensor, flops: int) -> ToMe:
    """The ToMe that is nearest to `flops` from below."""
    tome = ToMe(model, 0)

    def fits(r: int) -> bool:
        tome.r = r
        return count_flops(partial(tome, x)) <= flops

    tome.r = bisect.bisect_left(range(math.prod(tome.model.grid(x)) // 2), True, key=fits)
    return tome


class Run:
    """The measurements on one device."""

    def __init__(self, device: str, small: bool) -> None:
        self.device, self.dtype = torch.device(device), torch.float32 if device == "cpu" else torch.bfloat16
        self.shapes = [("base", 224, 128), ("base", 518, 16), ("large", 224, 64), ("large", 518, 8)]
        self.shapes = [("small", 224, 4)] if small or device == "cpu" else self.shapes
        self.options = {"depth": 3} if small else {}
        self.setting = cache(self._setting)

    def _setting(self, width: str, size: int, batch: int) -> tuple[Any, Tensor]:
        torch.manual_seed(0)
        with self.device:
            model = timm.create_model(f"vit_{width}_patch14_dinov2", img_size=size, init_values=0.1, **self.options)
        return model.eval().to(self.dtype), phantoms(batch, size)[0].to(self.device, self.dtype)

    def _race(self, calls: list[Callable[[], object]]) -> Tensor:
        return race(calls, self.device, 1, 3)

    def _throughput(self, models: dict[str, nn.Module], x: Tensor, compile: bool) -> Row:
        """The images a second of each of `models`, and the speed-up of the second over the first."""
        if compile:
            torch.compiler.reset()
            models = {name: torch.compile(m, fullgraph=True, dynamic=False) for name, m in models.items()}
        times = self._race([graphed(m, x) for m in models.values()])
        rates = {name: len(x) / float(t.median()) for name, t in zip(models, times.T, strict=True)}
        return {"speedup": ratio(times), "batch": len(x), "images_per_second": rates}

    def pruner(self) -> Row:
        model, _ = self.setting(*self.shapes[0])
        dense, x = tp.prunable(model), phantoms(32, 224)[0].to(self.device, self.dtype)
        stream = dense.embed(x)
        for block in dense.blocks[:3]:
            stream = block(stream)
        subspace = tp.fit_subspace(tokens := stream.x[:, 1:].float(), 64)
        Z, P_L, pruner = tokens - subspace.mean, subspace.projector, tp.ConstrainedPruner(1.0)
        select = partial(tp.select_tokens, Z, P_L, epsilon=1.0, coverage_fn=tp.rankme)
        times = race(
            [partial(plain_loop, Z[0], P_L, 1.0, rankme_of), partial(pruner.fit_batch, Z, P_L), select],
            self.device,
            0,
            3 if Z.is_cuda else 1,
        )
        results = pruner.fit_batch(Z, P_L)
        row = {"fit_batch_speedup": len(Z) * ratio(times, 1), "select_tokens_speedup": len(Z) * ratio(times, 2)}
        trajectories = [[float(mu) for mu in result.mu_trajectory] for result in results[:4]]
        return row | {
            "plain_loop_ms": 1e3 * float(times[:, 0].median()),
            "k": [int(r.k) for r in results],
            "mu": trajectories,
        }

    def tokens(self, shape: Shape, compile: bool) -> Row:
        model, x = self.setting(*shape)
        fast = tp.prune_tokens(model, x[:8], keep=0.25)
        dense, ours = (count_flops(partial(m, x[:1])) for m in (model, fast))
        models = {"dense": model, "tokenprune": fast}
        if not compile or (x.is_cuda and shape == self.shapes[0]):  # ToMe is slow to compile
            models |= {"ToMe": tome_within(model, x[:1], ours), "unpruned": tp.prunable(model)}
        return self._throughput(models, x, compile) | {"flop_ratio": dense / ours}

    def packed(self, repeats: int) -> Row:
        model, x = self.setting(*self.shapes[0])
        fit_on, x = x[:8], x.repeat(repeats, 1, 1, 1)
        packed = tp.prune_tokens(model, fit_on, epsilon=0.3)
        fixed = tp.prune_tokens(model, fit_on, keep=float(packed.select(x).mask.float().mean()))
        return {"share_of_fixed_speed": ratio(self._race([partial(fixed, x), partial(packed, x)])), "batch": len(x)}

    def heads(self) -> Row:
        model, x = self.setting(*self.shapes[0])
        plan = dict.fromkeys(range(len(model.blocks)), range(model.blocks[0].attn.num_heads // 2))
        models = [tp.prunable(model), tp.mask_heads(model, plan), tp.remove_heads(model, plan)]
        times, flops = self._race([graphed(m, x) for m in models]), [count_flops(partial(m, x[:1])) for m in models]
        return {"masked_speedup": ratio(times, 1), "speedup": ratio(times, 2), "flop_ratio": flops[0] / flops[2]}

    def compress(self) -> Row:
        model, x = self.setting(*self.shapes[0])
        start = time.perf_counter()
        fast = tp.compress(model, x, speedup=2, batch_size=len(x), progress=False)
        return {
            "asked": 2,
            "seconds": time.perf_counter() - start,
            "speedup": ratio(self._race([partial(m, x) for m in (model, fast)])),
        }

    def specialist(self, compile: bool) -> Row:
        """A specialist that gives a mask, beside the first shape's ViT, which is spared a decoder."""
        model, x = self.setting(*self.shapes[0])
        size = list(x.shape[2:])
        form, source = Form(list(x.shape[1:]), [1, *size], size, False, None), timm.create_model(PRETRAINED)
        models = {"dense": model, "tokenprune": finished(replace(DEEP, side=SPECIALIST_SIDE).build(form, source), x)}
        return self._throughput(models, x, compile) | {"side": SPECIALIST_SIDE}

    def fits(self) -> Row:
        """Seconds for each fit, on the first shape's batch of images."""
        model, x = self.setting(*self.shapes[0])
        seconds = {}
        for fit, options in {
            tp.prune_tokens: {"keep": 0.25},
            tp.prune_heads: {"remove": 4},
            tp.prune_blocks: {"remove": 2},
        }.items():
            start = time.perf_counter()
            fit(model, x, **options)
            seconds[fit.__name__] = time.perf_counter() - start
        return seconds

    def files(self) -> Row:
        """`embed` on JPEGs of 512 pixels, beside the same model on batches that are already on the device."""
        model, x = self.setting(*self.shapes[0])
        fast, rounds = tp.prune_tokens(model, x[:8], keep=0.25), 16 if x.is_cuda else 1
        scans = [Image.fromarray(scan.numpy()) for scan in (60 * phantoms(16, 512)[0][:, 0] + 60).clamp(0, 255).byte()]
        batches = x.split(16) * rounds
        with tempfile.TemporaryDirectory() as home:
            for number in range(count := rounds * len(x)):
                scans[number % len(scans)].save(Path(home, f"{number}.jpg"))

            def embed() -> None:
                with tempfile.TemporaryDirectory() as out:
                    tp.embed(fast, home, out, progress=False)

            times = race([lambda: [fast(each) for each in batches], embed], self.device, 0, 3)
        seconds = dict(zip(("model", "embed"), times.median(0).values.tolist(), strict=True))
        return {"share_of_bare_speed": ratio(times), "images_per_second": {k: count / v for k, v in seconds.items()}}

    def check(self, check: Callable[[str], None]) -> Row:
        check(str(self.device))
        return {"passed": True}

    def rows(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        yield from ((f"check/{check.__name__}", partial(self.check, check)) for check in CHECKS)
        yield from ((measure.__name__, measure) for measure in (self.pruner, self.heads, self.compress, self.fits))
        yield "files", self.files
        yield from ((f"packed/{repeats}", partial(self.packed, repeats)) for repeats in (1, 4))
        for compile, mode in ((False, "eager"), (True, "compiled")):
            for shape in self.shapes:
                yield f"tokens/ViT-{shape[0][0].upper()} at {shape[1]}, {mode}", partial(self.tokens, shape, compile)
                if shape == self.shapes[0] and (self.device.type == "cuda" or not compile):  # it is slow to compile
                    yield f"specialist/{mode}", partial(self.specialist, compile)


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="three blocks of ViT-S, to check that it runs")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder for device-cuda.json or device-cpu.json")
    args, deadline, failed = parser.parse_args(), time.perf_counter() + 480, []
    results = Results(args.out / f"device-{args.device}.json", args.device)
    for name, measure in Run(args.device, args.small).rows():
        if time.perf_counter() > deadline:
            print(f"Out of time before {name!r}; run this again to go on.")
            break
        try:
            with torch.no_grad():
                results.once(name, measure)
        except Exception:  # one broken feature should not hide the others' results
            traceback.print_exc()
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else f"The results are in {results.path.name}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
