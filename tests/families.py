"""A small random model of every supported family."""

import os

import timm
import torch
import transformers as hf

EVERY_FAMILY = bool(os.environ.get("EVERY_FAMILY"))  # set before a release; otherwise the long tests take a few
TIMM = {"embed_dim": 32, "depth": 4, "num_heads": 2, "img_size": 32, "patch_size": 8}
HF = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = HF | {"intermediate_size": 64}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def _timm(name, **options):
    return lambda: timm.create_model(name, **TIMM | options)


FAMILIES = {
    "vit": _timm("vit_small_patch16_224", num_classes=5),
    "deit": _timm("deit_small_patch16_224", num_classes=5),
    "deit-distilled": _timm("deit_small_distilled_patch16_224", num_classes=5),
    "deit3": _timm("deit3_small_patch16_224", num_classes=5),
    "dinov2": _timm("vit_small_patch14_dinov2"),
    "dinov2-registers": _timm("vit_small_patch14_reg4_dinov2", dynamic_img_size=True),
    "dinov2-swiglu": _timm("vit_giant_patch14_dinov2", mlp_ratio=4),
    "dinov3": _timm("vit_small_patch16_dinov3"),
    "dinov3-swiglu": _timm("vit_small_plus_patch16_dinov3_qkvb"),
    "eva02": _timm("eva02_small_patch14_224", num_classes=5, mlp_ratio=2),
    "eva02-base": _timm("eva02_base_patch14_224"),
    "clip": _timm("vit_base_patch16_clip_quickgelu_224", num_classes=5),
    "siglip": _timm("vit_base_patch16_siglip_224"),
    "no-class-token": _timm("vit_medium_patch16_gap_240", num_classes=5),
    "qk-norm": _timm("vit_small_patch16_224", qk_norm=True, norm_layer="rmsnorm", num_classes=0),
    "one-channel": _timm("vit_small_patch16_224", in_chans=1, num_classes=0),
    "non-square": _timm("vit_small_patch16_224", img_size=(24, 48), num_classes=0),
    "hf-vit": lambda: hf.ViTModel(hf.ViTConfig(**WIDE)),
    "hf-vit-classifier": lambda: hf.ViTForImageClassification(hf.ViTConfig(**WIDE, num_labels=5)),
    "hf-dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**HF, use_swiglu_ffn=True)),
    "hf-dinov2-classifier": lambda: hf.Dinov2ForImageClassification(hf.Dinov2Config(**HF)),
    "hf-registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**HF)),
    "hf-registers-classifier": lambda: hf.Dinov2WithRegistersForImageClassification(hf.Dinov2WithRegistersConfig(**HF)),
    "hf-dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE, num_register_tokens=2, use_gated_mlp=True)),
    "hf-clip": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**WIDE)),
    "hf-clip-projection": lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**WIDE, projection_dim=8)),
    "hf-clip-classifier": lambda: hf.CLIPForImageClassification(hf.CLIPConfig(vision_config=WIDE, text_config=TEXT)),
    "hf-siglip": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**WIDE)),
    "hf-siglip-classifier": lambda: hf.SiglipForImageClassification(
        hf.SiglipConfig(vision_config=WIDE, text_config=TEXT)
    ),
}


def make(name, count=8):
    """A model whose every weight matters, LayerScale and biases included, and images for it."""
    torch.manual_seed(0)
    model = FAMILIES[name]().eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0, 0.1) if "bias" in key else parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, 0.7 * parameter[0].numel() ** -0.5)
    size = (24, 48) if name == "non-square" else (32, 32)
    return model, torch.randn(count, 1 if name == "one-channel" else 3, *size)


def tensors(output):
    """The tensors of a model's output, whatever its type."""
    return [output] if isinstance(output, torch.Tensor) else list(output.values())


def features(model, x):
    if hasattr(model, "forward_features"):
        return model.forward_features(x)
    towers = [tower for name, tower in model.named_children() if name.startswith(("vision_model", "vit", "dinov2"))]
    return [*towers, model][0](x).last_hidden_state
