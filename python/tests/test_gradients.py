"""Gradients where the caller changes what it received, or where ranks differ in what needs one."""

import dataclasses
import functools

import pytest
import torch

import ferry
from layer import EXPERTS, LOCAL, Layer, same
from ranks import on_ranks

shared = functools.cache(ferry.Group)


@on_ranks(
    *({"how": how} for how in ("in place", "replaced")),
    {"how": "replaced", "at_home": True},
    {"how": "in place", "per": "rank"},
)
def test_changed_weights_count_in_the_result_and_in_the_gradients(
    rank, how, per="expert", at_home=False
):
    layer = Layer(rank)
    x, weights = layer.x.requires_grad_(), layer.weights.requires_grad_()
    got = ferry.dispatch(shared(), x, layer.ids, weights, experts=EXPERTS, per=per)
    got.ids.add_(100)
    if how == "in place":
        got.weights.mul_(2).add_(1)
    else:
        got = dataclasses.replace(got, weights=2 * got.weights + 1)
    y = ferry.combine(got.x, got, weighted=True, at_home=at_home)
    factor = ((2 * weights + 1) * (layer.ids >= 0)).sum(1, keepdim=True).detach()
    same(y.detach(), (x * factor + 0).detach().bfloat16())
    y[:, 5].sum().backward()
    assert torch.equal(x.grad[:, 5:6].float(), factor)
    assert torch.equal(weights.grad, 2 * x[:, 5:6].float() * (layer.ids >= 0))


def stock_loop(got, gains):
    """As in transformers: it starts from zeros, and skips the experts that have no rows."""
    answers = torch.zeros_like(got.x)
    for expert in got.expert_rows.nonzero().flatten().tolist():
        (rows,) = torch.where(got.ids == expert)
        answers = answers.index_add(0, rows, (got.x[rows] * gains[expert]).bfloat16())
    return answers


@on_ranks({"trained": "all"}, {"trained": "experts"}, {"trained": "rows of rank 0"})
def test_a_rank_with_nothing_to_learn_still_makes_its_backward_calls(rank, trained):
    layer = Layer(rank, tokens=(4, 0, 3, 2))
    ids = torch.where(layer.ids // LOCAL == 2, -1, layer.ids)
    x = layer.x.requires_grad_(trained == "all" or (trained != "experts" and rank == 0))
    gains = torch.full((LOCAL,), 2.0, requires_grad=trained != "rows of rank 0")
    for _ in range(2):
        got = ferry.dispatch(shared(), x, ids, experts=EXPERTS)
        ferry.combine(stock_loop(got, gains), got)[:, 5].sum().backward()
    shared().check()
    if x.requires_grad:
        assert torch.equal(x.grad[:, 5].long(), 4 * (ids >= 0).sum(1))
    if gains.requires_grad and rank != 2:
        sums = [2 * layer.all_x[tokens, 5].float().sum().item() for tokens, _ in layer.by_expert]
        assert gains.grad.tolist() == sums


@on_ranks()
def test_where_no_rank_needs_a_gradient_the_results_have_none(rank):
    layer = Layer(rank)
    got = ferry.dispatch(shared(), layer.x, layer.ids, layer.weights, experts=EXPERTS)
    y = ferry.combine(got.x, got, weighted=True)
    assert not (got.x.requires_grad or got.weights.requires_grad or y.requires_grad)


@on_ranks()
def test_the_cure_for_a_refused_gradient_keeps_it(rank):
    layer = Layer(rank)
    x = layer.x.double().requires_grad_()
    with pytest.raises(TypeError, match=r"pass x\.bfloat16\(\)"):
        ferry.dispatch(shared(), x, layer.ids, experts=EXPERTS)
    with pytest.raises(TypeError, match="pass dequantise=True$"):
        ferry.dispatch(shared(), x.bfloat16(), layer.ids, experts=EXPERTS, fp8=True)
    got = ferry.dispatch(
        shared(), x.bfloat16(), layer.ids, experts=EXPERTS, fp8=True, dequantise=True
    )
    ferry.combine(got.x, got).sum().backward()
    assert torch.equal(x.grad[:, 0].long(), (layer.ids >= 0).sum(1))
