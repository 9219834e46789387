"""The formats against torch's own casts and against their stated errors, and training with them."""

import functools

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from layer import EXPERTS, LOCAL, MOST, Layer, same, to_fp8
from ranks import RANKS, on_ranks

shared = functools.cache(ferry.Group)
FP8 = torch.float8_e4m3fn


def wide(layer):
    """Rows of very different sizes, one of zeros, and one with an outlier."""
    x = layer.all_x.float() * 2.0 ** (torch.arange(len(layer.all_x)) % 24 - 16)[:, None]
    x[1], x[2, 77] = 0, 3e4
    layer.all_x = x.bfloat16()
    layer.x = layer.own(layer.all_x)
    return layer


def to_mxfp8(x):
    blocks = x.float().unflatten(1, (-1, 32))
    powers = (blocks.abs().amax(2).double() / 448).log2().ceil().clamp(min=-127)
    codes = (blocks.double() / 2 ** powers[..., None]).float().flatten(1).to(FP8)
    return codes, (powers + 127).to(torch.uint8).view(torch.int32)


def to_nvfp4(x, global_scale):
    """torch has no cast to E2M1, so this takes the nearest of its values, even ones first."""
    blocks = x.float().unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) * (1 / 6) * global_scale).clamp(max=448).to(FP8)
    factors = torch.full_like(scales.float(), global_scale) / scales.float()
    scaled = torch.where(scales.float()[..., None] > 0, blocks * factors[..., None], 0).flatten(1)
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[order]
    nearest = (scaled.abs().clamp(max=6)[..., None] - sizes).abs().argmin(-1)
    codes = (order[nearest] + 8 * scaled.signbit()).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.view(torch.int32)


def untiled(scales, rows):
    tiles = scales.view(-1, scales.shape[1], 32, 4)
    return tiles.permute(0, 3, 2, 1).reshape(scales.shape)[:rows]


@on_ranks({"tiled": False}, {"tiled": True})
def test_the_quantisers_give_torchs_bits(rank, tiled):
    layer = wide(Layer(rank, real=True))
    if tiled:
        layer.x = torch.cat([layer.x[:, :1], layer.x], 1)[:, 1:]
    for name, scale, want in (
        ("fp8", None, to_fp8(layer.all_x)),
        ("fp8_pow2", None, to_fp8(layer.all_x, pow2=True)),
        ("mxfp8", None, to_mxfp8(layer.all_x)),
        ("nvfp4", None, to_nvfp4(layer.all_x, 1)),
        ("nvfp4", torch.tensor(11.25), to_nvfp4(layer.all_x, 11.25)),
    ):
        options = dict(quantise=name, global_scale=scale, tiled_scales=tiled)
        got = ferry.dispatch(shared(), layer.x, layer.ids, experts=EXPERTS, per="rank", **options)
        same(got.x.view(torch.uint8), want[0].view(torch.uint8)[layer.arrivals])
        same(untiled(got.scales, len(got.x)) if tiled else got.scales, want[1][layer.arrivals])


def largest(x, block):
    return x.abs().unflatten(1, (-1, block)).amax(2).repeat_interleave(block, 1)


#: As docs/formats.md states them, for a value x.
BOUNDS = {
    "fp8": lambda x: (x.abs() / 16).maximum(largest(x, 128).clamp(min=1e-4) * 2.2e-6),
    "fp8_pow2": lambda x: (x.abs() / 16).maximum(largest(x, 128).clamp(min=1e-4) * 4.4e-6),
    "fp8_ue8m0": lambda x: (x.abs() / 16).maximum(largest(x, 128).clamp(min=1e-4) * 4.4e-6),
    "mxfp8": lambda x: (x.abs() / 16).maximum(largest(x, 32) * 4.4e-6),
    "nvfp4": lambda x: largest(x, 16) * 0.18 + 0.006 / 0.0625,
}


@on_ranks()
def test_each_quantiser_keeps_within_its_bound_and_comes_near_it(rank):
    layer = wide(Layer(rank, hidden=512, real=True))
    x = layer.all_x[layer.arrivals].float()
    for name, bound in BOUNDS.items():
        scale = torch.tensor(0.0625) if name == "nvfp4" else None
        options = dict(experts=EXPERTS, per="rank", quantise=name, global_scale=scale)
        got = ferry.dispatch(shared(), layer.x, layer.ids, **options)
        values = ferry.dequantise(got.x, got.scales, name, scale)
        assert 0.8 < ((values - x).abs() / bound(x)).nan_to_num().max() <= 1, name
        restored = ferry.dispatch(shared(), layer.x, layer.ids, dequantise=True, **options)
        same(restored.x, values.bfloat16())
        assert restored.scales is None


@on_ranks(*({"dtype": t} for t in (torch.bfloat16, torch.float16, torch.float32)))
def test_sums_keep_within_their_bounds_and_a_tokens_own_node_loses_nothing(rank, dtype):
    layer = Layer(rank, real=True)
    x = layer.x.to(dtype) / 3
    got = ferry.dispatch(shared(), x, layer.ids, layer.weights, experts=EXPERTS)
    exact, lossy = (ferry.combine(got.x, got, weighted=True, fp8=each) for each in (False, True))
    weights, far = layer.weights * (layer.ids >= 0), layer.ids // (2 * LOCAL) != rank // 2
    want, crossing = (x.double() * w.sum(1, keepdim=True) for w in (weights, weights * far))
    rounding = 3.1 * (want.abs() * torch.finfo(dtype).eps / 2 + 2.0**-25)
    if dtype == torch.float32:
        rounding *= 2
    quantising = (crossing.abs() / 16).maximum(largest(crossing, 128) * 2.2e-6)
    assert ((exact - want).abs() <= rounding).all()
    assert ((lossy - want).abs() <= rounding + quantising).all()
    stays = (weights * far).sum(1) == 0
    same(lossy[stays], exact[stays])
    assert (lossy != exact)[~stays].any(1).all()


@on_ranks()
def test_fp8_sums_keep_tiny_gradients_and_hide_no_infinity(rank):
    layer = Layer(rank, tokens=(1, 1, 1, 1))
    ids, x = torch.tensor([[(rank + 2) % RANKS * LOCAL]]), torch.full((1, 256), 2.0**-60)
    x[0, 5], x[0, 200] = torch.inf, torch.nan
    got = ferry.dispatch(shared(), x, ids, layer.weights[:, :1].contiguous(), experts=EXPERTS)
    y = ferry.combine(got.x, got, fp8=True)
    assert torch.equal(y.isnan(), ~x.isfinite())
    assert torch.allclose(y[x.isfinite()], x[x.isfinite()], rtol=1e-6, atol=0)


def step(group, layer, x, weights, **options):
    got = ferry.dispatch(group, x, layer.ids, weights, experts=EXPERTS, **options)
    answers = got.x * layer.gain(got.ids)[:, None]
    return got.x.dtype, ferry.combine(answers, got, weighted=True, fp8="fp8" in options)


def gradients_check(layer, x, weights, y, tolerance):
    slope = torch.linspace(-1, 1, 256)
    (y.float() * slope).sum().backward()
    want = slope * (layer.gains() * layer.weights).sum(1, keepdim=True)
    torch.testing.assert_close(x.grad.float(), want, rtol=tolerance, atol=tolerance / 100)
    want = layer.gains() * (layer.x.float() * slope).sum(1, keepdim=True)
    torch.testing.assert_close(weights.grad, want, rtol=0, atol=300 * tolerance)


@on_ranks(
    {"dtype": torch.float32, "tolerance": 1e-6},
    {"dtype": torch.float16, "tolerance": 2e-3},
    {"dtype": torch.bfloat16, "tolerance": 2e-2, "autocast": True},
    {"dtype": torch.float16, "tolerance": 2e-3, "autocast": True},
)
def test_it_trains_in_each_dtype_and_under_autocast(rank, dtype, tolerance, autocast=False):
    layer = Layer(rank, real=True)
    x = layer.x.to(torch.float32 if autocast else dtype).requires_grad_()
    weights = layer.weights.clone().requires_grad_()
    with torch.autocast(x.device.type, dtype if autocast else None, autocast):
        sent, y = step(shared(), layer, x, weights)
    assert sent == y.dtype == dtype
    gradients_check(layer, x, weights, y, tolerance)


@on_ranks({"compiled": False}, {"compiled": True})
def test_fp8_goes_both_ways_and_the_gradient_comes_back_whole(rank, compiled):
    layer, grads = Layer(rank, real=True, tokens=(5, 6, 7, 8)), []
    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    for options in {}, {"fp8": True, "dequantise": True}:
        x = layer.x.clone().requires_grad_()
        how = run if options else step
        sent, y = how(shared(), layer, x, layer.weights, max_tokens=8, **options)
        (y * torch.linspace(-1, 1, 256)).sum().backward()
        grads.append(x.grad)
    same(*grads)
    assert sent == torch.bfloat16 and not torch.equal(y, layer.result())
    torch.testing.assert_close(y, layer.result(), rtol=0.14, atol=1e-3)


@on_ranks()
def test_bad_choices_of_a_format_are_refused(rank):
    layer = Layer(rank)
    for options, words in (
        (dict(quantise="fp4"), "quantise is 'fp4': expected one of fp8, .*nvfp4"),
        (dict(quantise="mxfp8", fp8=True), "cannot both be given"),
        (dict(dequantise=True), "nothing is quantised"),
        (dict(tiled_scales=True), "there are no scales"),
        (dict(fp8=True, dequantise=True, tiled_scales=True), "dequantise excludes"),
        (dict(quantise="nvfp4", global_scale=torch.ones(2)), "global_scale has shape"),
        (dict(fp8=True, global_scale=torch.ones(())), "only nvfp4 has one"),
    ):
        with pytest.raises((ValueError, ferry.Error), match=words):
            ferry.dispatch(shared(), layer.x, layer.ids, experts=EXPERTS, **options)
    shared().check()


def gemm_scales(scales, rows):
    """[experts, rows, scales] of what FlashInfer's grouped GEMM takes."""
    by_row = scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3)
    assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    return by_row.flatten(4).flatten(1, 3)[:, :rows]


@on_ranks({"hook": False}, {"hook": True})
def test_low_latency_serves_nvfp4_as_vllm_and_sglang_ask(rank, hook):
    layer, buffer = Layer(rank, real=True), deep_ep.Buffer(dist.group.WORLD)
    all_codes, all_scales = to_nvfp4(layer.all_x, 300.0)
    all_scales, all_outer = all_scales.view(torch.uint8), layer.all_x[:, 0].float()
    given = layer.ids, MOST, EXPERTS

    def check(rows, scales, outer, counts, finish):
        finish and finish()
        assert counts.tolist() == layer.counts
        for e, (tokens, _) in enumerate(layer.by_expert):
            same(rows[e, : len(tokens)], all_codes[tokens])
            same(scales()[e, : len(tokens)], all_scales[tokens])
            outer is None or same(outer[e, : len(tokens)], all_outer[tokens])

    options = dict(use_fp8=False, use_nvfp4=True, return_recv_hook=hook)
    (rows, tiles), counts, handle, _, finish = buffer.low_latency_dispatch(
        layer.x, *given, x_global_scale=torch.full((LOCAL,), 300.0), **options
    )
    assert rows.shape == (RANKS * MOST, 128, LOCAL) and tiles.shape == (32, 4, 2, 4, 4, LOCAL)
    check(rows.permute(2, 0, 1), lambda: gemm_scales(tiles, RANKS * MOST), None, counts, finish)
    with pytest.raises(ValueError, match="x_global_scale differs between experts"):
        buffer.low_latency_dispatch(layer.x, *given, x_global_scale=torch.rand(LOCAL), **options)

    for swizzled in False, True:
        (rows, got, outer), counts, handle, _, finish = buffer.low_latency_dispatch_fp4(
            *map(layer.own, (all_codes, all_scales)),
            *given,
            per_token_scale=layer.own(all_outer),
            swizzle_scales=swizzled,
            return_recv_hook=hook,
        )
        scales = functools.partial(gemm_scales if swizzled else lambda s, _: s, got, RANKS * MOST)
        check(rows, scales, outer, counts, finish)
    ones = torch.ones(LOCAL, RANKS * MOST, 256, dtype=torch.float16)
    y = buffer.low_latency_combine(ones, layer.ids, layer.weights, handle)[0]
    same(y[:, 0], (layer.weights * (layer.ids >= 0)).sum(1).half())
    buffer.destroy()
