"""Models as people have them: with hooks, with weights that were never trained, and with their own preprocessing."""

import copy
import json
from pathlib import Path

import pytest
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import tokenprune as tp
from tests.families import TEXT, WIDE, make, tensors
from tokenprune.vit.hub import open_model
from tokenprune.vit.huggingface import OLDEST


def doubled(module, inputs, output):
    return 2 * output


@pytest.mark.parametrize(
    ("name", "layer"),
    [("vit", ""), ("vit", "blocks"), ("vit", "blocks.1.mlp.fc1"), ("vit", "norm"), ("hf-vit-classifier", "vit")],
)
def test_a_hook_that_would_be_lost_is_refused(name, layer):
    model, _ = make(name)
    model.get_submodule(layer).register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match=f"{layer or 'the model'} has a forward hook"):
        tp.prunable(model)


@pytest.mark.parametrize("layer", ["patch_embed.proj", "head"])
def test_a_hook_outside_the_blocks_is_kept(layer):
    model, x = make("vit")
    model.get_submodule(layer).register_forward_hook(doubled)
    assert_close(tp.prunable(model)(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_hook_on_a_pruned_model_is_refused_where_it_would_be_skipped(tmp_path):
    model, x = make("vit")
    same = tp.prunable(model)
    same.register_forward_hook(doubled)
    for call in (
        lambda: tp.evaluate(model, same, x),
        lambda: tp.save(same, tmp_path),
        lambda: tp.remove_heads(same, {}),
    ):
        with pytest.raises(ValueError, match="forward hook"):
            call()


def test_a_hook_put_back_on_a_pruned_model_runs():
    model, x = make("dinov2")
    same = tp.prunable(model)
    for each in (model, same):
        each.blocks[1].ls1.register_forward_hook(doubled)
    assert_close(same(x), model(x), atol=1e-4, rtol=1e-4)


def test_the_hooks_of_transformers_itself_do_not_count():
    model, x = make("hf-vit")
    expected = model(x, output_hidden_states=True)
    assert_close(tensors(tp.prunable(model)(x))[0], expected.last_hidden_state, atol=1e-4, rtol=1e-4)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A ViT saved without a pooler, as the first DINO models were, and one image."""
    monkeypatch.chdir(tmp_path)
    model, _ = make("hf-vit")
    model.pooler = None
    model.save_pretrained("trial_7788/vit")
    hf.ViTImageProcessor(size=32).save_pretrained("trial_7788/vit")
    Image.effect_mandelbrot((50, 40), (-2, -1, 1, 1), 50).save("a.png")
    return "trial_7788/vit"


def pooled(model, out):
    tp.embed(model, "a.png", out, progress=False)
    return load_file(next(out.glob("*.safetensors")))["pooled"]


@pytest.mark.parametrize("how", ["command", "python", "copy", "checkpoint"])
def test_a_random_pooler_is_not_used(published, how, tmp_path):
    model = open_model(published) if how == "command" else hf.ViTModel.from_pretrained(published)
    class_token = model(tp.prunable(model).preprocess.load("a.png")).last_hidden_state[:, 0]
    model = (
        copy.deepcopy(model) if how == "copy" else tp.load(tp.save(model, "saved")) if how == "checkpoint" else model
    )
    assert_close(pooled(model, tmp_path / "out"), class_token, atol=1e-4, rtol=1e-4)


def test_a_random_classifier_is_no_head_until_it_is_trained(published, flop_clock):
    model, x = hf.ViTForImageClassification.from_pretrained(published, num_labels=3), make("hf-vit")[1]
    assert "output_error" not in tp.evaluate(model, model, x)
    model.classifier.bias.data += 0.01
    assert "output_error" in tp.evaluate(model, model, x)


def test_random_weights_in_the_backbone_are_refused(published):
    weights = load_file(f"{published}/model.safetensors")
    save_file(
        {key: value.clone() for key, value in weights.items() if ".3." not in key}, f"{published}/model.safetensors"
    )
    for load in (open_model, hf.ViTModel.from_pretrained):
        with pytest.raises(ValueError, match=r"lack.*layers\.3"):
            tp.prunable(load(published))


@pytest.mark.parametrize("change", [{"image_size": 48}, {"num_channels": 1}], ids=str)
def test_a_stem_drawn_at_random_is_refused_until_it_is_trained(published, change):
    model = hf.ViTModel.from_pretrained(published, ignore_mismatched_sizes=True, **change)
    with pytest.raises(ValueError, match="lack embeddings"):
        tp.prunable(model)
    model.load_state_dict(hf.ViTModel(model.config).state_dict())
    assert len(tp.prunable(model).blocks) == 4


@pytest.mark.parametrize("absolute", [False, True])
def test_no_path_goes_into_a_checkpoint(published, absolute, tmp_path, monkeypatch):
    model = hf.ViTModel.from_pretrained(tmp_path / published if absolute else published)
    monkeypatch.chdir("trial_7788")  # from here, the relative path looks like a public name
    model = tp.prunable(model, preprocess=tp.Preprocess((32, 32), (0.5,) * 3, (0.5,) * 3))
    assert not any(b"trial_7788" in file.read_bytes() for file in tp.save(model, tmp_path / "saved").iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"size": {"height": 48, "width": 40}},
        {"size": {"shortest_edge": 48}, "do_center_crop": True, "crop_size": {"height": 48, "width": 48}},
        {"size": 32, "do_rescale": False, "image_mean": [100, 110, 120], "image_std": [50, 50, 60]},
        {"size": 40, "crop_size": 32, "image_mean": 0.0},
        {"size": 32, "rescale_factor": 1 / 127.5, "do_normalize": False},
    ],
    ids=str,
)
def test_files_are_prepared_as_the_image_processor_would(published, options):
    processor = hf.ViTImageProcessor(**options)
    processor.save_pretrained(published)
    Image.new("RGB", (60, 60), (200, 90, 30)).save("a.png")
    expected = processor(Image.open("a.png"), return_tensors="pt").pixel_values
    assert_close(tp.prunable(open_model(published)).preprocess.load("a.png"), expected, atol=1e-4, rtol=1e-4)


def test_a_clip_tower_gets_the_processor_of_its_whole_model(tmp_path):
    hf.CLIPModel(hf.CLIPConfig(vision_config=WIDE, text_config=TEXT, projection_dim=8)).save_pretrained(tmp_path)
    settings = {"crop_size": 32, "image_mean": [0.1] * 3, "image_std": [0.3] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    whole = hf.CLIPModel.from_pretrained(tmp_path)
    for tower in (whole.vision_model, open_model(str(tmp_path))):
        assert tp.prunable(tower).preprocess == tp.Preprocess((32, 32), (0.1,) * 3, (0.3,) * 3)
    whole.config.name_or_path = ""  # as when the whole model is gone
    with pytest.raises(ValueError, match="normalisation is unknown"):
        _ = tp.prunable(whole.vision_model).preprocess


def test_an_old_transformers_is_named(monkeypatch, tmp_path):
    model, _ = make("hf-vit")
    tp.save(model, tmp_path)
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    for call in (lambda: tp.prunable(model), lambda: tp.load(tmp_path)):
        with pytest.raises(ImportError, match=f"needs transformers {OLDEST} or later, but 5.17.0"):
            call()
    assert f"transformers>={OLDEST}" in Path(__file__).parents[1].joinpath("settings.ini").read_text()
