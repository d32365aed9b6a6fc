"""`embed` writes one model's features for the files that are there, and for all of them."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import tokenprune as tp
from tests.files import noise, picture, slice_file, volume
from tokenprune import workers
from tokenprune.samples import phantoms, tiny_segmenter, tiny_vit
from tokenprune.tools import embedding
from tokenprune.tools.encoder import Encoder

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
MODEL = tp.prunable(tiny_vit(depth=1)).requires_grad_(False)
SCAN = noise(4, 16, 16) * np.uint16([1, 2, 3, 9])[:, None, None]


def embedded(images="scans", model=MODEL, **options):
    """The files that failed, and each row's file and features."""
    failed = tp.embed(model, images, "out", progress=False, **options)
    rows = json.loads(Path("out/index.json").read_text())["rows"]
    return failed, {row["file"]: load_file(f"out/{row['shard']}")["pooled"][row["row"]] for row in rows}


def pictures(count):
    for number in range(count):
        picture(f"scans/{number:03}.png", noise(seed=number))


def test_files_are_shared_out_only_on_request(monkeypatch, capsys):
    pictures(70)
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(embedded(share=(1, 2))[1]) == 6
    assert "used 6 file(s) of 70 (the share of process 1 of 2)" in capsys.readouterr().err
    assert len(embedded()[1]) == 70


def test_rows_follow_their_files_and_nothing_is_deleted(capsys):
    pictures(3)
    before = embedded()[1]
    Path("scans/000.png").rename("scans/new.png")
    Path("scans/001.png").rename("elsewhere.png")
    assert_close(embedded()[1], {"002.png": before["002.png"], "new.png": before["000.png"]})
    assert "2 file(s) embedded earlier are gone" in capsys.readouterr().err
    Path("elsewhere.png").rename("scans/001.png")
    assert torch.equal(embedded()[1]["001.png"], before["001.png"]) and len(list(Path("out").glob("0*"))) == 2


def test_a_changed_file_is_reported_and_loses_its_rows():
    pictures(2)
    before = embedded()[1]
    Path("scans/001.png").replace("scans/000.png")
    failed, rows = embedded()
    assert list(failed) == ["000.png"] and not rows
    assert_close(embedded()[1], {"000.png": before["001.png"]})


def test_a_table_says_which_rows_belong():
    pictures(2)
    for names in (["scans/000.png", "scans/001.png"], ["scans/001.png"]):
        Path("a.csv").write_text("\n".join(["image", *names]))
        assert list(embedded("a.csv")[1]) == names


def test_a_series_is_embedded_again_when_a_damaged_slice_is_mended():
    whole = MODEL(MODEL.preprocess.load(volume("scans", SCAN)))
    last, names = slice_file("scans", 3), [slice_file("", index).name for index in range(4)]
    good = last.read_bytes()
    last.write_bytes(good[:-99])
    failed, rows = embedded()
    assert list(failed) == names[3:] and list(rows) == names[:3] and embedded()[0] == failed
    last.write_bytes(good)
    failed, rows = embedded()
    assert not failed and list(rows) == names
    assert_close(torch.stack(list(rows.values())), whole)
    last.unlink()  # it held the brightest pixel, so the others change
    assert_close(torch.stack(list(embedded()[1].values())), MODEL(MODEL.preprocess.load("scans")))


@pytest.mark.parametrize(
    "other",
    [
        lambda: tiny_vit(depth=1, global_pool="avg", fc_norm=False),
        lambda: tiny_vit(depth=1, act_layer="relu"),
        lambda: tp.prunable(MODEL, preprocess=tp.Preprocess(**vars(MODEL.preprocess) | {"window": (40, 400)})),
    ],
    ids=["pooling", "activation", "window"],
)
def test_the_same_weights_with_other_settings_are_another_model(other):
    pictures(1)
    assert embedded()[0] == embedded(model=tp.load(tp.save(MODEL, "saved")))[0] == {}
    with pytest.raises(ValueError, match="another model"):
        embedded(model=other())


def test_another_budget_is_another_model(brief_training):
    pictures(1)
    fast = tp.prune_tokens(tiny_vit(depth=2), phantoms(8)[0], keep=0.5)
    embedded(model=fast)
    fast.gates["1"].selector.keep = 0.25
    with pytest.raises(ValueError, match="another model"):
        embedded(model=fast)


def test_of_two_models_that_start_together_one_is_refused(monkeypatch):
    pictures(2)
    barrier, latest = threading.Barrier(2, timeout=30), embedding.latest
    monkeypatch.setattr(embedding, "latest", lambda shards: (barrier.wait(), latest(shards))[1])  # both saw no shard
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(embedded, model=model) for model in (MODEL, tp.remove_heads(MODEL, {0: [0]}))]
    assert sorted("another model" in str(run.exception()) for run in runs) == [False, True]
    assert len(list(Path("out").glob("0*"))) == 1


def test_a_run_that_wrote_nothing_leaves_the_folder_free():
    picture("scans/outline.png", noise() > 150)
    with pytest.raises(ValueError, match="no images in scans"):
        embedded()
    pictures(1)
    assert list(embedded(model=tiny_vit(depth=2))[1]) == ["000.png"]


def test_a_table_of_absolute_paths_puts_none_in_the_index():
    pictures(2)
    shutil.move("scans", "trial_7788")
    Path("lists").mkdir()
    Path("lists/a.csv").write_text("\n".join(["image", *map(str, Path("trial_7788").absolute().iterdir())]))
    assert sorted(embedded("lists/a.csv")[1]) == ["000.png", "001.png"]


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


def test_lanes_give_what_one_thread_does(two_threads, monkeypatch):
    pictures(70)
    Path("scans/013.png").write_bytes(b"torn")
    monkeypatch.setattr(embedding, "BYTES_PER_SHARD", 20 * 48 * 4)
    threads, run = set(), Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda *call: (threads.add(threading.get_ident()), run(*call))[1])
    failed, rows = embedded(batch_size=4)
    assert list(failed) == ["013.png"] and len(threads - {threading.get_ident()}) == 2
    assert len(rows) == 69 and len(list(Path("out").glob("0*"))) == 4
    assert_close(rows, {name: MODEL(MODEL.preprocess.load(f"scans/{name}"))[0] for name in rows})


def test_a_pipeline_runs_in_the_callers_thread(two_threads):
    pictures(5)
    model, threads = tp.prunable(tiny_segmenter()), set()
    model.decoder.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    tp.embed(model, "scans", "out", batch_size=1, progress=False)
    assert threads == {threading.get_ident()}


def test_forked_readers_return_every_result_in_order_whatever_its_size(monkeypatch):
    monkeypatch.setattr(workers, "SLOT_BYTES", 4096)
    sizes = [10, 5000, 0, 900, 20] * 6
    results = list(workers.beside_device(lambda size: (os.getpid(), torch.arange(float(size))), sizes))
    assert os.getpid() not in {process for process, _ in results}
    assert_close([tensor for _, tensor in results], [torch.arange(float(size)) for size in sizes])


def test_files_that_other_processes_read_are_embedded_and_accounted_for(monkeypatch, capsys):
    """A model on a GPU is fed in this way."""

    def forked(pool, depth, function, items):
        return workers.beside_device(function, items) if isinstance(items, list) else map(function, items)

    monkeypatch.setattr(embedding, "ahead", forked)
    pictures(40), picture("scans/outline.png", noise() > 150)
    Path("scans/013.png").write_bytes(b"torn")
    failed, rows = embedded()
    assert list(failed) == ["013.png"] and "used 39 file(s); passed over 2" in capsys.readouterr().err
    assert_close(rows, {name: MODEL(MODEL.preprocess.load(f"scans/{name}"))[0] for name in rows})
