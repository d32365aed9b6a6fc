"""Prune a pretrained DINOv2 on real images, time it, draw what it kept, and load it again.

Usage: python examples/demo.py [folder of your own images]
"""

import sys
from pathlib import Path

import timm
import torch
from skimage import data
from torch import Tensor

import tokenprune as tp

OUT = Path("demo-output")


def shipped_images(preprocess: tp.Preprocess) -> tuple[Tensor, Tensor]:
    """Crops of scikit-image's medical pictures to fit on, and the four whole pictures to test on."""
    pictures = []
    for name in ("retina", "microaneurysms", "immunohistochemistry", "cell"):
        pixels = torch.from_numpy(getattr(data, name)()) / 255
        pictures.append(pixels.permute(2, 0, 1) if pixels.ndim == 3 else pixels.expand(3, -1, -1))
    generator, crops = torch.Generator().manual_seed(0), []
    for pixels in pictures * 16:
        size, *corner, turn = torch.rand(4, generator=generator).tolist()
        side = int(min(pixels.shape[1:]) * (0.4 + 0.5 * size))
        top, left = (int(share * (length - side)) for share, length in zip(corner, pixels.shape[1:], strict=True))
        crops.append(preprocess(pixels[:, top : top + side, left : left + side].rot90(int(4 * turn), (1, 2))))
    return torch.stack(crops), torch.stack([preprocess(pixels) for pixels in pictures])


def own_images(folder: str, preprocess: tp.Preprocess) -> tuple[Tensor, Tensor]:
    """Up to 128 of the user's images to fit on, and up to 16 others to test on."""
    x = tp.sample(folder, preprocess, 144)
    held = min(16, len(x) // 4)
    if not held:
        raise ValueError(f"the demo needs at least 4 images, and {folder} holds {len(x)}")
    return x[held:], x[:held]


def main() -> None:
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    preprocess = tp.prunable(model).preprocess
    fit_on, test_on = own_images(sys.argv[1], preprocess) if len(sys.argv) > 1 else shipped_images(preprocess)
    print(f"Fitting DINOv2-S on {len(fit_on)} unlabelled images ...")
    fast = tp.prune_tokens(model, fit_on, keep=0.25)

    report = tp.evaluate(model, fast, test_on[torch.arange(16) % len(test_on)])
    chosen = fast.select(test_on)
    with torch.no_grad():
        total = fast.trace(fast.embed(test_on), fast.grid(test_on)).cuts[0].score.sum(1)
    print(f"tokens kept:    {int(chosen.k[0])} of {chosen.mask.shape[1]} patches")
    print(f"coverage lost:  {(chosen.delta_C / total).mean():.0%} of the scout's score")
    print(f"feature cosine: {report['feature_cosine']:.2f} with the dense model")
    print(f"speed-up:       {report['speedup']:.2f}x by the clock, at batch 16 ({report['flop_ratio']:.2f}x in FLOPs)")

    checkpoint = tp.save(fast, OUT / "checkpoint", report=report)
    tp.show_kept(fast, test_on).savefig(OUT / "kept.png", dpi=120)
    with torch.no_grad():
        torch.testing.assert_close(tp.load(checkpoint)(test_on), fast(test_on))
    print(f"Wrote {OUT / 'kept.png'} and {checkpoint}, which loads again with the same output.")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"demo: {error}")
