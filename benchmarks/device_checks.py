"""Every feature gives on a device what it gives on the CPU. Plain functions, so that the GPU run needs no pytest."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.testing import assert_close

import tokenprune as tp
from tokenprune.samples import phantoms, tiny_vit
from tokenprune.theory.problem import eigen

FUNCTIONALS = (tp.energy, tp.coding_rate, tp.rankme)


def _tokens() -> tuple[Tensor, Tensor]:
    Z = torch.randn(4, 96, 48, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 48)
    return Z, tp.fit_subspace(Z, 40).projector


def _models() -> list[nn.Module]:
    torch.manual_seed(0)
    # With a free image size, timm builds the rotary table on the CPU at every call.
    options = {"embed_dim": 128, "num_heads": 2, "depth": 4, "img_size": 64, "dynamic_img_size": False}
    rotary = timm.create_model("vit_small_patch16_dinov3", init_values=1.0, **options)
    return [tiny_vit(embed_dim=64), tiny_vit(embed_dim=64, num_classes=5), rotary.eval()]


def _alike(a: Tensor, b: Tensor) -> None:
    """Equal but for rounding, which may move a patch across the cut."""
    assert torch.cosine_similarity(a.float().cpu(), b.float().cpu(), dim=-1).mean() > 0.98


def functionals(device: str) -> None:
    Z, P_L = _tokens()
    for f in FUNCTIONALS:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            mask = (Z[..., 0] > 0).float().to(device).requires_grad_()
            with torch.enable_grad(), torch.autocast(mask.device.type):
                value = f(Z.to(device, dtype), P_L.to(device), mask)
                assert torch.autograd.grad(value.sum(), mask)[0].isfinite().all()
            assert_close(value.cpu(), f(Z.to(dtype), P_L, mask.cpu()), rtol=1e-4, atol=0)


def solvers(device: str) -> None:
    Z, P_L = (tensor.to(device) for tensor in _tokens())
    assert_close(tp.fit_subspace(Z, 40).projector, P_L, atol=1e-4, rtol=0)
    assert tp.gumbel_sigmoid(Z[..., 0], generator=torch.Generator(device)).unique().tolist() == [0, 1]
    for f in FUNCTIONALS:
        results = tp.ConstrainedPruner(1.0, coverage_fn=f).fit_batch(Z, P_L)
        for mask in (torch.stack([r.mask for r in results]), tp.select_tokens(Z, P_L, epsilon=1.0, coverage_fn=f).mask):
            assert mask.device == Z.device
            assert (f(Z.double(), P_L.double()) - f(Z.double(), P_L.double(), mask.double()) <= 1 + 1e-6).all()


def spectra(device: str) -> None:
    for tokens in (0, 5, 200):
        Y = torch.randn(3, tokens, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        G = Y.mT @ Y
        values, vectors = (part.cpu() for part in eigen(G.to(device)))
        assert_close(values, torch.linalg.eigvalsh(G), atol=1e-11, rtol=0)
        assert_close(vectors * values[:, None] @ vectors.mT, G, atol=1e-10, rtol=0)


def fixed_and_packed_budgets(device: str) -> None:
    x, _ = phantoms(16)
    for model in _models():
        for budget in ({"keep": 0.5}, {"epsilon": 0.2}):
            fast = tp.prune_tokens(model, x, **budget)
            for dtype in (torch.float32, torch.float16, torch.bfloat16):
                moved = copy.deepcopy(fast).to(device, dtype)
                _alike(moved.forward_features(x.to(device, dtype)), fast.forward_features(x))


def no_waiting_for_the_device(device: str) -> None:
    x, _ = phantoms(8)
    for model in _models():
        fast, batch = tp.prune_tokens(model, x, keep=0.5).to(device), x.to(device)
        expected = fast(batch)
        if batch.is_cuda:
            torch.cuda.set_sync_debug_mode("error")
        try:
            output = fast(batch)
        finally:
            if batch.is_cuda:
                torch.cuda.set_sync_debug_mode("default")
        assert_close(output, expected)


def every_fit(device: str) -> None:
    x, masks = phantoms(24)
    model, head = tiny_vit(embed_dim=64).to(device), nn.Linear(64, 1)
    small = tp.prune_blocks(tp.prune_heads(model, x, remove=2), x, remove=1)
    for fast in (tp.prune_tokens(small, x, keep=0.5, head=head), tp.prune_tokens(small, x, recall=0.8, masks=masks)):
        fast = tp.distill(fast, model, x, minutes=0.01, head=head, progress=False)
        assert {p.device for p in fast.parameters()} == {model.pos_embed.device}
        assert tp.evaluate(model, fast, x, head=head, masks=masks)["feature_cosine"] > 0.8
        with tempfile.TemporaryDirectory() as folder:
            _alike(tp.load(tp.save(fast, folder)).forward_features(x), fast.forward_features(x.to(device)))


def files(device: str) -> None:
    fast = tp.prune_tokens(tiny_vit(embed_dim=64), phantoms(8)[0], keep=0.5)
    with tempfile.TemporaryDirectory() as folder:
        Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).save(path := Path(folder, "scan.png"))
        expected = fast(fast.preprocess.load(path))
        assert tp.embed(fast.to(device), path, Path(folder, "out"), progress=False) == {}
        (shard,) = Path(folder, "out").glob("*.safetensors")
        _alike(load_file(shard)["pooled"], expected)
        assert tp.show_kept(fast, path).axes


def many_files(device: str) -> None:
    """Enough for other processes to read them, with one that is damaged."""
    fast, pixels = tp.prunable(tiny_vit(depth=1)), (60 * phantoms(64)[0][:, 0] + 60).clamp(0, 255).byte()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as out:
        for number, scan in enumerate(pixels[1:], 1):
            Image.fromarray(scan.numpy()).save(Path(folder, f"{number:02}.png"))
        expected = fast(torch.cat([fast.preprocess.load(path) for path in sorted(Path(folder).iterdir())]))
        Path(folder, "00.png").write_bytes(b"torn")
        assert list(tp.embed(fast.to(device), folder, out, progress=False)) == ["00.png"]
        (shard,) = Path(out).glob("*.safetensors")
        assert_close(load_file(shard)["pooled"], expected, atol=0.01, rtol=0)


CHECKS: list[Callable[[str], None]] = [
    functionals,
    solvers,
    spectra,
    fixed_and_packed_budgets,
    no_waiting_for_the_device,
    every_fit,
    files,
    many_files,
]
