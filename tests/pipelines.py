"""A small random pipeline of every kind that people have, on the real classes."""

from functools import partial

import open_clip
import peft
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from monai.networks.nets import UNETR, ViT
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from tests.families import HF, TIMM, WIDE

SIDE = TIMM["img_size"]


class Decoded(nn.Module):
    """`read(vit, x)` gives two blocks' tokens, and a small decoder turns them into pixel logits."""

    def __init__(self, vit, read, outputs=1):
        super().__init__()
        self.vit, self.read = vit, read
        self.decoder = nn.Sequential(
            nn.Conv2d(64, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, outputs, 1)
        )

    def forward(self, x):
        grid = x.shape[2] // 8, x.shape[3] // 8
        tokens = torch.cat([state[:, -grid[0] * grid[1] :] for state in self.read(self.vit, x)], dim=-1)
        return F.interpolate(self.decoder(tokens.mT.unflatten(2, grid)), x.shape[2:], mode="bilinear")


def intermediates(vit, x):
    return vit.forward_intermediates(x, [1, 3], norm=True, output_fmt="NLC", intermediates_only=True)


def own_loop(vit, x):
    tokens, states = vit.patch_embed(x) + vit.pos_embed[:, 1:], []
    for block in vit.blocks:
        tokens = block(tokens)
        states.append(tokens)
    return states[1::2]


@torch.no_grad()
def frozen(vit, x):
    return [state.detach() for state in intermediates(vit, x)]


def hidden_states(vit, x):
    return vit(x, output_hidden_states=True).hidden_states[2::2]


class Hooked(Decoded):
    """Collects its features with closures, as the first DPT did."""

    def __init__(self):
        super().__init__(small("vit_small_patch16_224"), self.collect)
        self.states = {}
        for number in (1, 3):
            self.vit.blocks[number].register_forward_hook(lambda _, given, out, n=number: self.states.update({n: out}))

    def collect(self, vit, x):
        vit(x)
        return [self.states.pop(number) for number in (1, 3)]


class MeanPooled(VisionTransformer):
    """A subclass with its own `forward_features` and `forward`, as RETFound has."""

    def forward_features(self, x):
        tokens = torch.cat([self.cls_token.expand(len(x), -1, -1), self.patch_embed(x)], dim=1) + self.pos_embed
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens[:, 1:].mean(1))

    def forward(self, x):
        return self.head(self.forward_features(x))


class Chunk(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = block(x)
        return x


def chunked():
    """The layout of Meta's DINOv2: blocks in chunks, each padded with identities so that they keep their numbers."""
    vit = small("vit_small_patch14_dinov2", num_classes=3)
    vit.blocks = nn.Sequential(Chunk(vit.blocks[:2]), Chunk([nn.Identity(), nn.Identity(), *vit.blocks[2:]]))
    return nn.Sequential(vit)


def metas(**options):
    """Meta's own class, where a clone of its repository is on the path."""
    models = pytest.importorskip("dinov2.models.vision_transformer")
    vit = models.DinoVisionTransformer(**TIMM, init_values=0.5, **options)
    return Decoded(vit, lambda vit, x: vit.get_intermediate_layers(x, [1, 3]))


def small(name, **options):
    return timm.create_model(name, **TIMM | options)


def with_lora(model, targets):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


NECK = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}
BACKBONE = partial(hf.Dinov2Config, **HF, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
TOWER = {"image_size": SIDE, "patch_size": 8, "width": 32, "layers": 4, "head_width": 16}
TEXT = {"context_length": 4, "vocab_size": 8, "width": 32, "heads": 2, "layers": 2}
TIMM_TOWER = {"image_size": SIDE, "timm_model_name": "test_vit", "timm_pool": "token", "timm_proj": "linear"}
MONAI = {"in_channels": 3, "img_size": SIDE, "hidden_size": 32, "mlp_dim": 64, "num_heads": 2, "spatial_dims": 2}

PIPELINES = {
    "forward_intermediates": lambda: Decoded(small("vit_small_patch14_reg4_dinov2"), intermediates, outputs=3),
    "get_intermediate_layers": lambda: Decoded(
        small("deit_small_patch16_224"), lambda vit, x: vit.get_intermediate_layers(x, [1, 3])
    ),
    "rotary": lambda: Decoded(small("vit_small_patch16_dinov3"), intermediates),
    "own loop": lambda: Decoded(small("vit_small_patch16_224"), own_loop),
    "no_grad and detach": lambda: Decoded(small("vit_small_patch16_224"), frozen),
    "hooks": Hooked,
    "hidden_states": lambda: Decoded(hf.ViTModel(hf.ViTConfig(**WIDE)), hidden_states),
    "hidden_states, rotary": lambda: Decoded(hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE)), hidden_states),
    "smp DPT": lambda: smp.DPT(
        "tu-test_vit",
        encoder_weights=None,
        img_size=SIDE,
        decoder_intermediate_channels=(8,) * 4,
        decoder_fusion_channels=8,
        classes=2,
    ),
    "features_only": lambda: small("vit_small_patch16_224", features_only=True, out_indices=(0, 2)),
    "Dinov2Backbone": lambda: hf.Dinov2Backbone(hf.Dinov2Config(**HF, out_indices=[2, 4])),
    "transformers DPT": lambda: hf.DPTForSemanticSegmentation(
        hf.DPTConfig(**WIDE, **NECK, backbone_out_indices=[0, 1, 2, 3], num_labels=3, use_auxiliary_head=False)
    ),
    "Depth Anything": lambda: hf.DepthAnythingForDepthEstimation(
        hf.DepthAnythingConfig(
            backbone_config=BACKBONE(), patch_size=8, reassemble_hidden_size=32, head_hidden_size=8, **NECK
        )
    ),
    "timm subclass": lambda: MeanPooled(**TIMM, num_classes=3),
    "chunked blocks": chunked,
    "Meta's DINOv2": partial(metas, block_chunks=0),
    "Meta's DINOv2, SwiGLU in chunks": partial(metas, block_chunks=2, ffn_layer="swiglufused"),
    "OpenCLIP": lambda: open_clip.CLIP(8, TOWER, TEXT).visual,
    "OpenCLIP on timm": lambda: open_clip.CLIP(8, TIMM_TOWER, TEXT).visual,
    "MONAI ViT": lambda: ViT(**MONAI, patch_size=8, num_layers=4),
    "MONAI UNETR": lambda: UNETR(**MONAI, out_channels=2, feature_size=2),
    "peft on timm": lambda: with_lora(small("vit_small_patch16_224", num_classes=3), ["qkv", "fc2"]),
    "peft on transformers": lambda: with_lora(hf.ViTForImageClassification(hf.ViTConfig(**WIDE)), ["q_proj", "v_proj"]),
}


def make(name, seed=0):
    """A pipeline whose every weight matters, and images for it."""
    torch.manual_seed(seed)
    model = PIPELINES[name]().eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim < 2 or not parameter.numel():
                parameter.normal_(0.05, 0.1) if "bias" in key else parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, 0.7 * parameter[0].numel() ** -0.5)
    return model, torch.randn(8, 3, SIDE, SIDE)
