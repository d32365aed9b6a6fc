"""Every notebook runs from top to bottom."""

import subprocess
import sys
from pathlib import Path

import pytest

NBS = Path(__file__).parents[1] / "nbs"


@pytest.mark.parametrize(
    "path", sorted([*NBS.glob("*.ipynb"), *NBS.glob("[a-z]*/*.ipynb")]), ids=lambda path: path.stem
)
def test_notebook(path):
    result = subprocess.run([Path(sys.executable).with_name("nbdev-test"), path], capture_output=True, text=True)
    assert result.returncode == 0 and "Success." in result.stdout, result.stdout + result.stderr
