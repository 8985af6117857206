"""A gradient through any operation is refused when it is asked for, and inference never notices."""

import weakref

import flatmul
import flatmul.torch
import pytest
import torch
from flatmul.torch import QuantizedLinear
from torch import nn
from torch.autograd import forward_ad


def operations(device):
    """Functions from a 64 x 64 matrix to another, which put it in each place that takes floats."""
    w = torch.randn(64, 64, device=device)
    planes, fp4, ids = (
        flatmul.quantize(w),
        flatmul.quantize(w, mode="nvfp4"),
        torch.zeros_like(w[:, :1]).int(),
    )
    weights, stack, heads = flatmul.prepare(*planes), [plane[None] for plane in planes], w[None, None]
    layer, sdpa = QuantizedLinear(*planes), flatmul.scaled_dot_product_attention
    return {
        "matmul": weights.matmul,
        "matmul's bias": lambda v: weights.matmul(w, bias=v[0]),
        "matmul into out": lambda v: weights.matmul(v, torch.empty_like(w)),
        "matmul into a view": lambda v: weights.matmul(v, w.repeat(2, 1)[64:]),
        "gather": lambda v: flatmul.prepare(*stack).gather(v, ids)[:, 0],
        "quantized_matmul": lambda v: flatmul.quantized_matmul(v, *planes),
        "quantized_matmul's scales": lambda v: flatmul.quantized_matmul(w, planes[0], v[:, :1], planes[2]),
        "gather_qmm": lambda v: flatmul.gather_qmm(v, *stack)[0],
        "qqmm": lambda v: flatmul.qqmm(v, *fp4),
        "qqmm's floats": lambda v: flatmul.qqmm(w, v),
        "dequantize": lambda v: flatmul.dequantize(*planes[:2], v[:, :1]),
        "rms_norm": lambda v: flatmul.rms_norm(v, None, 1e-5),
        "rms_norm's weight": lambda v: flatmul.rms_norm(w, v[0], 1e-5),
        "queries": lambda v: sdpa(v[None, None], heads, heads, scale=0.1)[0, 0],
        "values": lambda v: sdpa(heads, heads, v[None, None], scale=0.1)[0, 0],
        "mask": lambda v: sdpa(heads, heads, heads, scale=0.1, mask=v)[0, 0],
        "sinks": lambda v: sdpa(heads, heads, heads, scale=0.1, sinks=v[0, :1])[0, 0],
        "layer": layer,
        "registered norm": lambda v: flatmul.torch.rms_norm(w, v[0], 1e-5),
        "registered attention": lambda v: flatmul.torch.attention(heads, v[None, None], heads, scale=0.1)[
            0, 0
        ],
    }


@pytest.mark.parametrize("name", operations("cpu"))
def test_a_gradient_is_refused_and_inference_goes_on(device, name):
    operation, v = operations(device)[name], torch.randn(64, 64, device=device, requires_grad=True)
    wanted, y = operation(v.detach()), operation(v)
    assert torch.equal(y, wanted) and not wanted.requires_grad
    y += v
    with pytest.raises(RuntimeError, match="no gradients"):
        torch.autograd.grad(y.sum(), v)
    with torch.no_grad():
        assert not operation(v).requires_grad
    with torch.inference_mode():
        assert torch.equal(operation(v), wanted)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradients"):
        operation(forward_ad.make_dual(v.detach(), torch.ones_like(v)))


def test_a_gradient_is_refused_with_numpys_weights_too():
    weights, v = flatmul.prepare(torch.randn(64, 64).numpy()), torch.randn(3, 64, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradients"):
        (v + weights.matmul(v)).sum().backward()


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


def test_compiled_inference_needs_no_no_grad(device):
    block = nn.Sequential(nn.LayerNorm(64), QuantizedLinear.from_linear(nn.Linear(64, 8))).to(device)
    x = torch.randn(3, 64, device=device)
    y = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, block(x))
    with pytest.raises(RuntimeError, match="no gradients"):
        y.sum().backward()
