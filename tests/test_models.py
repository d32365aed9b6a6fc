"""Models as people have them: with hooks, with weights that were never trained, and with their own preprocessing."""


import pytest
from torch.testing import assert_close

import tokenprune as tp
from tests.families import make, tensors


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


def test_the_hooks_of_transformers_itself_do_not_count():
    model, x = make("hf-vit")
    expected = model(x, output_hidden_states=True)
    assert_close(tensors(tp.prunable(model)(x))[0], expected.last_hidden_state, atol=1e-4, rtol=1e-4)
