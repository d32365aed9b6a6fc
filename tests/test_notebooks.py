"""Every notebook runs from top to bottom."""

import gc
import multiprocessing
import sys
from pathlib import Path

import pytest
from nbdev import test as nbdev_test

NBS = Path(__file__).parents[1] / "nbs"

# Each notebook gets a process of its own, forked from one that has done the slow imports.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["timm", "nbdev.test", "scipy.ndimage"])


def run(path):
    gc.freeze()
    passed, _ = nbdev_test.test_nb(path, basepath=path.parent)
    sys.exit(0 if passed else 1)


@pytest.mark.parametrize(
    "path", sorted([*NBS.glob("*.ipynb"), *NBS.glob("[a-z]*/*.ipynb")]), ids=lambda path: path.stem
)
def test_notebook(path):
    process = context.Process(target=run, args=(path,))
    process.start()
    process.join()
    assert process.exitcode == 0
