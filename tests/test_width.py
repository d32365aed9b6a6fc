"""The costs that choose heads and MLP units, against the slow way, and the surgery on awkward models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import tokenprune as tp
from tokenprune.fit.sensitivity import Branch, damped
from tokenprune.samples import phantoms, tiny_vit
from tokenprune.theory.ridge import Ridge

quick = settings(derandomize=True, deadline=None, database=None, max_examples=25)


@st.composite
def branches(draw):
    """Units of any rank, seen in too few rows or in many."""
    group, groups, rows = draw(st.integers(1, 3)), draw(st.integers(1, 6)), draw(st.sampled_from([1, 4, 200]))
    generator, units, moments = torch.Generator().manual_seed(draw(st.integers(0, 99))), group * groups, Ridge()
    mix = torch.randn(draw(st.integers(1, units)), units, generator=generator)
    for half in (False, True):
        x = torch.randn(rows, len(mix), generator=generator) @ mix + draw(st.sampled_from([0, 50]))
        moments.add(x, x[:, :0], held=half)
    return Branch(moments, torch.randn(3, units, generator=generator).double(), group)


@quick
@given(branches())
def test_the_curve_is_the_held_back_error_of_each_regression(branch):
    halves = [branch.moments.moments(half)[1] for half in (False, True)]
    for count in range(len(branch.order) + 1):
        gone, rest, expected = branch.order[:count], branch.order[count:], 0
        for fitted, held in (halves, halves[::-1]):
            missed = torch.eye(len(fitted)).double()[gone]
            missed[:, rest] = -torch.linalg.solve(damped(fitted)[rest][:, rest], fitted[rest][:, gone]).T
            change = branch.reads[:, gone] @ missed
            expected += (change @ held @ change.T).trace() / 2
        assert_close(branch.curve[count], expected.clamp_min(0), atol=1e-6 * float(branch.curve.max()), rtol=1e-5)


@quick
@given(branches())
def test_the_order_has_every_unit_once_and_keeps_groups_whole(branch):
    assert sorted(branch.order.tolist()) == list(range(len(branch.order)))
    groups = branch.order.view(-1, branch.group) // branch.group
    assert (groups == groups[:, :1]).all()


@pytest.mark.parametrize("remove", [1, 7, 13, 24])
@pytest.mark.parametrize("images", [phantoms(1)[0], phantoms(33)[0]], ids=len)
@torch.no_grad()
def test_exactly_that_many_heads_go(remove, images):
    small = tp.prune_heads(tiny_vit(), images, remove=remove)
    assert sum(block.attn.num_heads for block in small.blocks) == 24 - remove
    assert small(images).isfinite().all()
