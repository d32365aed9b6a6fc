"""The solvers on real tokens, and the equality of masked and removed heads under a probe."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

import tokenprune as tp
from benchmarks import solvers
from benchmarks.results import Results
from benchmarks.study import fit_probe, study

PLAN = {3: [5], 4: [2], 6: [3], 7: [1], 9: [3, 4], 10: [4], 11: [1, 3]}


def _solvers(root: Path) -> dict[str, Any]:
    """Block-3 tokens of 50 BRISC and 50 BUSI test scans, in one rank-64 subspace of both calibration sets."""
    tokens = [study(root, name).tokens[3][:, 1:] for name in ("brisc", "busi")]
    subspace = tp.fit_subspace((each[:256] for each in tokens), 64)
    return solvers.measure(torch.cat([each[256:306] for each in tokens]) - subspace.mean, subspace.projector)


def _probe(root: Path) -> dict[str, Any]:
    """Lesion or not on BUSI, by a probe of the dense class token. The figures are read back from `eval.json`."""
    s = study(root, "busi")
    (fit, test), sick = s.data.folds[0], s.lesion.any(1)
    probe, test = fit_probe(s.features[fit, 0], sick[fit]), test[:300]
    masked, removed = tp.mask_heads(s.model, PLAN), tp.remove_heads(s.model, PLAN)
    report = tp.evaluate(masked, removed, s.data.x[test], head=lambda f: probe(f[:, 0]), labels=sick[test].long())
    with tempfile.TemporaryDirectory() as folder:
        written = json.loads((tp.save(removed, folder, report=report) / "eval.json").read_text())
    figures = {"masked_f1": written["report"]["dense_f1"], "removed_f1": written["report"]["f1"]}
    return figures | {"agreement": report["agreement"], "images": report["images"], "parameters": written["parameters"]}


def core(root: Path, results: Results) -> None:
    results.once("solvers", lambda: _solvers(root))
    results.once("probe", lambda: _probe(root))
