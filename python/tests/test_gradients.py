"""Gradients agree with autograd on torch's own operations, or are refused. The forward pass keeps its bits."""

import weakref

import flatmul
import flatmul.torch as ours
import pytest
import torch
from flatmul.torch import QuantizedLinear, QuantizedWeights
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

# The ceilings of `exact` and of `high`, on the relative L2 error.
CEILING = {torch.float32: 1e-5, torch.bfloat16: 4e-3}


def softmax_attention(q, k, v, visible, added=0.0, sinks=None, cap=None):
    k, v = (own.repeat_interleave(q.shape[1] // k.shape[1], 1) for own in (k, v))
    scores = q @ k.mT * 0.3
    scores = ((scores if cap is None else cap * (scores / cap).tanh()) + added).masked_fill(~visible, -1e30)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] @ v * visible.any(-1, keepdim=True), scores.logsumexp(-1)


def differentiable(device):
    """Pairs of functions of a 64 x 64 matrix, ours and torch's, which put it in each place that has a gradient."""
    w, ids = torch.randn(64, 64, device=device), torch.randint(4, (64, 2), device=device)
    planes, stacked = flatmul.quantize(w), flatmul.quantize(torch.randn(4, 64, 64, device=device))
    floats, stack = flatmul.dequantize(*planes), flatmul.dequantize(*stacked)
    weights, experts, layer = flatmul.prepare(*planes), flatmul.prepare(*stacked), QuantizedLinear(*planes)
    narrow = QuantizedWeights.from_floats(torch.randn(4, 64, 32, device=device), torch.randn(4, 64), 32)
    held, numbers = QuantizedWeights(*stacked), torch.arange(64, device=device)
    table, causal = torch.randn(70, 8, device=device), (numbers[:, None] >= numbers)[:16, :16]
    starts, counts = torch.tensor([0, 1, 1, 7], device=device), torch.tensor([9, 0, 6], device=device)
    pages = torch.tensor([[3, 0, 5], [9, 9, 9], [1, 7, 0]], device=device)

    def chosen(x, matrices):
        return (matrices[ids] @ x.view(64, -1, matrices.shape[2], 1))[..., 0]

    def normed(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    def turned(x):
        (cos, sin), a, b = table[numbers + 3, None].chunk(2, -1), x[..., :4], x[..., 4:8]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., 8:]], -1)

    def qkv(v):
        return v.view(2, 4, 16, 32), v.T.reshape(2, 4, 16, 32)[:, :2], v.flip(0).view(2, 4, 16, 32)[:, 2:]

    def packed(v):
        pools = v.T.reshape(8, 2, 4, 64)[:, :1], v.view(8, 2, 4, 64)[:, 1:]
        options = {"query_starts": starts, "key_counts": counts, "page_table": pages, "max_queries": 6}
        return ours.attention(v[:16].view(8, 2, 64), *pools, scale=0.3, mask="causal", **options)

    def unpacked(v):
        q, pools, rows = (
            v[:16].view(8, 2, 64),
            (v.T.reshape(8, 2, 4, 64)[:, 0], v.view(8, 2, 4, 64)[:, 1]),
            [],
        )
        for own, first, keys in (0, 0, 9), (2, 1, 6):
            k, values = (pool[pages[own]].flatten(0, 1)[None, None, :keys] for pool in pools)
            queries = q[first : starts[own + 1]].transpose(0, 1)[None]
            rows.append(
                softmax_attention(queries, k, values, causal[keys - queries.shape[2] : keys, :keys])[0]
            )
        return torch.cat([*(own[0].transpose(0, 1) for own in rows), 0 * q[:1]])

    def mixed(v):
        gate, up = chosen(v, stack).chunk(2, -1)
        terms = chosen(functional.silu(gate) * up, narrow.weight.clone()) + narrow.bias[ids]
        return (terms * v[:, :2, None] * (ids != 0)[..., None]).sum(1)

    def gpt_oss(gate, up):
        return gate.clamp(max=1) * (1.7 * gate.clamp(max=1)).sigmoid() * (up.clamp(-1, 1) + 1)

    return {
        "matmul": (lambda v: weights.matmul(v, bias=v[0]), lambda v: v @ floats.T + v[0]),
        "gather": (lambda v: experts.gather(v, ids, bias=v[:4]), lambda v: chosen(v, stack) + v[:4][ids]),
        "quantized_matmul": (lambda v: flatmul.quantized_matmul(v, *planes), lambda v: v @ floats.T),
        "not transposed": (lambda v: flatmul.quantized_matmul(v, *planes, False), lambda v: v @ floats),
        "a stack": (lambda v: flatmul.quantized_matmul(v[None], *stacked), lambda v: v @ stack.mT),
        "gather_qmm": (
            lambda v: flatmul.gather_qmm(v.view(4, 16, 64), *stacked, ids[:5, 0], ids[:5, 1]),
            lambda v: v.view(4, 16, 64)[ids[:5, 0]] @ stack[ids[:5, 1]].mT,
        ),
        "rms_norm": (lambda v: flatmul.rms_norm(v, v[0], 1e-5), lambda v: normed(v, v[0])),
        "torch: layer": (layer, lambda v: v @ floats.T),
        "torch: dense": (lambda v: ours.dense_linear(v, v[:5], v[0, :5]), lambda v: v @ v[:5].T + v[0, :5]),
        "torch: experts": (
            lambda v: ours.experts(v, held, narrow, ids.where(ids != 0, -1), v[:, :2], skip_negative=True),
            mixed,
        ),
        "torch: fused gate": (
            lambda v: ours.fused_linear(v, layer, norm_weight=v[0], eps=1e-5, activation="gelu"),
            lambda v: (
                functional.gelu(normed(v, v[0]) @ floats[:32].T, approximate="tanh")
                * (normed(v, v[0]) @ floats[32:].T)
            ),
        ),
        "torch: residual": (
            lambda v: ours.fused_linear(v, layer, residual=v * 2),
            lambda v: v @ floats.T + 2 * v,
        ),
        "torch: heads": (
            lambda v: ours.fused_qkv(
                v,
                layer,
                heads=(2, 1, 1),
                eps=1e-5,
                head_weights=v[:3, :16],
                positions=numbers + 3,
                table=table,
            )[0],
            lambda v: turned(normed((v @ floats.T).view(64, 4, 16)[:, :2], v[:2, :16])),
        ),
        "torch: layer_norm": (
            lambda v: ours.layer_norm(v, v[0], v[1], 1e-5),
            lambda v: functional.layer_norm(v, [64], v[0], v[1]),
        ),
        "torch: activate": (
            lambda v: ours.activate(ours.activate(v), "gelu"),
            lambda v: functional.gelu(functional.silu(v), approximate="tanh"),
        ),
        "torch: gpt-oss": (lambda v: ours.gate(v, v.T, "gpt-oss", 1.7, 1.0), lambda v: gpt_oss(v, v.T)),
        "torch: log_softmax": (ours.log_softmax, lambda v: v.log_softmax(-1)),
        "torch: log_probabilities": (
            lambda v: ours.log_probabilities(v, ids),
            lambda v: v.log_softmax(-1).gather(1, ids),
        ),
        "torch: argmax": (lambda v: ours.argmax(v)[1], lambda v: v.log_softmax(-1).amax(-1)),
        "torch: top_k": (lambda v: ours.top_k(v, 3)[1], lambda v: v.topk(3).values.softmax(-1)),
        "torch: causal": (
            lambda v: ours.attention(*qkv(v), scale=0.3, mask="causal"),
            lambda v: softmax_attention(*qkv(v), causal)[0],
        ),
        "torch: ragged window": (
            lambda v: ours.attention(
                *qkv(v), scale=0.3, mask="causal", window_size=5, first_positions=-starts[2:]
            ),
            lambda v: softmax_attention(
                *qkv(v), causal.triu(-4) & (numbers[:16] >= starts[2:, None, None, None])
            )[0],
        ),
        "torch: sinks, cap and sums": (
            lambda v: torch.cat(
                [
                    own.flatten()
                    for own in ours.attention(
                        *qkv(v),
                        scale=0.3,
                        mask=v[:16, :16],
                        sinks=v[0, :4],
                        soft_cap=3.0,
                        return_log_sum_exp=True,
                    )
                ]
            ),
            lambda v: torch.cat(
                [
                    own.flatten()
                    for own in softmax_attention(*qkv(v), causal | True, v[:16, :16], v[0, :4], 3.0)
                ]
            ),
        ),
        "torch: packed and paged": (packed, unpacked),
    }


def assert_within(got, wanted, ceiling):
    assert (
        got.shape == wanted.shape
        and (got.double() - wanted.double()).norm() <= ceiling * wanted.double().norm()
    )


@pytest.mark.parametrize("name", differentiable("cpu"))
def test_a_gradient_is_autograds_and_the_result_is_that_of_inference(device, name):
    (operation, reference), v = (
        differentiable(device)[name],
        torch.randn(64, 64, device=device, requires_grad=True),
    )
    inferred, wanted = operation(v.detach()), reference(v)
    direction = torch.randn_like(wanted)
    (gradient,) = torch.autograd.grad(wanted, v, direction)
    compiled = (
        [torch.compile(operation, fullgraph=True, backend="aot_eager")] if name.startswith("torch") else []
    )
    for function in operation, *compiled:
        y = function(v)
        assert torch.equal(y, inferred) and not inferred.requires_grad
        assert_within(y, wanted, CEILING[torch.float32])
        y *= 1
        assert_within(torch.autograd.grad(y, v, direction)[0], gradient, CEILING[torch.float32])
    with torch.inference_mode():
        assert torch.equal(operation(v), inferred)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradients"):
        operation(forward_ad.make_dual(v.detach(), torch.ones_like(v)))


@pytest.mark.parametrize("dtype", CEILING)
@pytest.mark.parametrize("piece", [1 << 26, 4096])
def test_a_layers_gradient_keeps_the_ceiling_and_saves_no_floats(device, dtype, piece, monkeypatch):
    monkeypatch.setattr(flatmul._rules, "_PIECE", piece)
    layer = QuantizedLinear.from_linear(nn.Linear(256, 200, device=device, dtype=dtype))
    x, saved = torch.randn(3, 5, 256, device=device, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):
        y = layer(x)
    assert {own.data_ptr() for own in saved} == {own.data_ptr() for own in layer.buffers()}
    direction, (codes, scales, biases, _) = torch.randn_like(y), layer.state_dict().values()
    floats = flatmul.dequantize(codes, scales.float(), biases.float())
    assert_within(
        torch.autograd.grad(y, x, direction)[0], direction.double() @ floats.double(), CEILING[dtype]
    )


def refused(device):
    w = torch.randn(64, 64, device=device)
    planes, heads, sdpa = flatmul.quantize(w), w[None, None], flatmul.scaled_dot_product_attention
    weights, parents = flatmul.prepare(*planes), torch.arange(-1, 63, device=device)[None]
    return {
        "matmul into out": lambda v: weights.matmul(v, torch.empty_like(w)),
        "matmul into a view": lambda v: weights.matmul(v, w.repeat(2, 1)[64:]),
        "quantized_matmul's scales": lambda v: flatmul.quantized_matmul(w, planes[0], v[:, :1], planes[2]),
        "qqmm's floats": lambda v: flatmul.qqmm(w, v),
        "dequantize": lambda v: flatmul.dequantize(*planes[:2], v[:, :1]),
        "attention into out": lambda v: sdpa(v[None, None], heads, heads, scale=0.1, out=heads.clone())[0, 0],
        "a tree": lambda v: sdpa(v[None, None], heads, heads, scale=0.1, tree=parents)[0, 0],
        "a ring": lambda v: ours.attention(heads, heads, v[None, None], scale=0.1, ring=True)[0, 0],
        "a cache": lambda v: ours.write_cache(v[None, None], cache := heads.clone()) or cache[0, 0],
    }


@pytest.mark.parametrize("name", refused("cpu"))
def test_a_gradient_without_a_rule_is_refused_and_inference_goes_on(device, name):
    operation, v = refused(device)[name], torch.randn(64, 64, device=device, requires_grad=True)
    wanted, y = operation(v.detach()), operation(v)
    assert torch.equal(y, wanted) and not wanted.requires_grad
    with pytest.raises(RuntimeError, match="no gradients"):
        torch.autograd.grad((y + v).sum(), v)
    with torch.no_grad():
        assert not operation(v).requires_grad


def test_a_second_gradient_is_refused():
    v = torch.randn(3, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(ours.activate(v).sum(), v, create_graph=True)


def test_a_gradient_passes_numpys_weights_and_straight_through_qqmm():
    w, v = torch.randn(64, 64), torch.randn(3, 64, requires_grad=True)
    fp4 = flatmul.quantize(w, mode="nvfp4")
    rounded = flatmul.dequantize(*fp4, mode="nvfp4", dtype="float32")
    for y, floats in (flatmul.prepare(w.numpy()).matmul(v), w), (flatmul.qqmm(v, *fp4), rounded):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), v)[0], floats.sum(0).expand(3, -1))


def test_what_comes_after_a_constant_result_can_be_trained(device):
    weights, head = flatmul.prepare(torch.randn(8, 64, device=device)), nn.Linear(8, 1, device=device)
    y = weights.matmul(torch.randn(3, 64, device=device))
    head(y).sum().backward()
    torch.testing.assert_close(head.weight.grad[0], y.sum(0))


def test_autograd_learns_that_out_was_overwritten(device):
    weights, x = flatmul.prepare(torch.randn(8, 64, device=device)), torch.randn(3, 64, device=device)
    gain, out = torch.ones(8, device=device, requires_grad=True), torch.ones(3, 8, device=device)
    loss = (gain * out).sum()
    weights.matmul(x, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_out_is_used_again_without_keeping_earlier_inputs(device):
    weights, out = flatmul.prepare(torch.randn(8, 64, device=device)), torch.empty(3, 8, device=device)
    inputs = []
    for _ in range(3):
        x = torch.randn(3, 64, device=device, requires_grad=True)
        assert torch.equal(weights.matmul(x, out), weights.matmul(x))
        inputs.append(weakref.ref(x))
    assert [own() is None for own in inputs] == [True, True, False]
