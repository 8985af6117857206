"""The delta rule, its convolution and the Hadamard rotation, against their definitions in float64."""

from itertools import pairwise

import flatmul
import flatmul.torch as ours
import numpy as np
import pytest
import torch
from common import FLOATS, assert_close, assert_same, normal
from torch.nn import functional

KEY_HEADS, HEADS, KEY_SIZE, SIZE, CHANNELS = 2, 6, 32, 64, 50
# The second sequence is empty, the third spans two borders of the gradient's chunks, and no sequence has the last row.
STARTS, ROWS = [0, 5, 5, 140, 150], 151
SPANS = list(pairwise(STARTS))


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def heads(dtype="float32"):
    """q, k, v, a, b and the decay."""
    rng = np.random.default_rng(0)
    shapes = [(KEY_HEADS, KEY_SIZE)] * 2 + [(HEADS, SIZE), (HEADS,), (HEADS,)]
    return [*(normal(rng, ROWS, *shape, dtype=dtype) for shape in shapes), 2 * normal(rng, 2, HEADS) - 1]


def channels(dtype="float32"):
    """x and the weights."""
    rng = np.random.default_rng(1)
    return [normal(rng, ROWS, CHANNELS, dtype=dtype), normal(rng, 4, CHANNELS)]


def on(device, arrays):
    return [torch.tensor(own, device=device) for own in arrays]


def doubles(arrays):
    return [torch.tensor(own.astype("float64")) for own in arrays]


def recurrence(q, k, v, a, b, decay, tiled=False):
    shared = [head % KEY_HEADS if tiled else head * KEY_HEADS // HEADS for head in range(HEADS)]
    q, k = (own[:, shared] / (own[:, shared].square().sum(2, keepdim=True) + 1e-6).sqrt() for own in (q, k))
    kept, rows = (-decay[0].exp() * functional.softplus(a + decay[1])).exp(), []
    for start, stop in SPANS:
        state = v.new_zeros(HEADS, KEY_SIZE, SIZE)
        for t in range(start, stop):
            state = state * kept[t, :, None, None]
            update = b[t, :, None].sigmoid() * (v[t] - (k[t, :, None] @ state)[:, 0])
            state = state + k[t, :, :, None] * update[:, None]
            rows.append((q[t, :, None] @ state)[:, 0] * KEY_SIZE**-0.5)
    return torch.stack([*rows, 0 * v[-1]])


def convolution(x, weights, silu=True):
    pieces = [functional.pad(x[start:stop].T, (3, 0)) for start, stop in SPANS if stop > start]
    sums = [functional.conv1d(own, weights.T[:, None], groups=CHANNELS).T for own in pieces]
    y = torch.cat([*sums, 0 * x[-1:]])
    return functional.silu(y) if silu else y


def rotation(x, factors, inverse=False):
    signs = [[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]
    y = ((x if inverse else x * factors).unflatten(-1, (-1, 32)) @ x.new_tensor(signs)).flatten(-2) / 32**0.5
    return y * factors if inverse else y


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("option", [False, True])
def test_each_computes_its_definition(dtype, option):
    starts, inputs = np.array(STARTS), heads(dtype)
    got = flatmul.delta_rule(*inputs, starts, tiled_heads=option)
    assert_close(got, recurrence(*doubles(inputs), option).numpy())
    rows = inputs[2], inputs[2][0, 0].astype("float32")
    assert_close(flatmul.hadamard(*rows, 32, option), rotation(*doubles(rows), option).numpy())
    inputs = channels(dtype)
    assert_close(
        flatmul.short_convolution(*inputs, starts, silu=option), convolution(*doubles(inputs), option).numpy()
    )
    assert got.dtype == dtype


def pools(device):
    """Slots need no clearing."""
    shapes = (3, 3 + 4, CHANNELS), (3, HEADS, KEY_SIZE, SIZE), (3, 9, HEADS, KEY_SIZE + SIZE + 1)
    return [torch.full(shape, torch.nan, device=device) for shape in shapes]


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("compiled", [False, True])
def test_steps_with_rejected_drafts_have_the_bits_of_a_prompt(device, compiled):
    (*rows, decay), (x, weights), (history, state, log) = (
        on(device, heads()),
        on(device, channels()),
        pools(device),
    )

    def step(x, rows, starts, before, after, **sequences):
        mixed = ours.short_convolution(x, weights, starts, silu=True, history=history, **sequences)
        y = ours.delta_rule(
            *rows, decay, starts, state=state, log=log, before=before, after=after, **sequences
        )
        return torch.cat([mixed, y.flatten(1)], 1)

    step = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True) if compiled else step
    whole = ints(0, ROWS, device=device)
    wanted = [
        ours.short_convolution(x, weights, whole, silu=True),
        ours.delta_rule(*rows, decay, whole).flatten(1),
    ]
    position = held = 0
    # The real tokens of each step, of which the first ones are certain, and the rejected drafts after them.
    for real, certain, rejected in (20, 20, 0), (3, 1, 2), (1, 1, 4), (5, 1, 0), (1, 1, 0):
        # Two rows of padding come first.
        given = [
            torch.cat([own[:2], own[position : position + real], own[:rejected] * torch.nan])
            for own in (x, *rows)
        ]
        got = step(
            given[0],
            given[1:],
            ints(0, 2, 2 + real + rejected, device=device),
            ints(0, held, device=device),
            ints(0, position + certain, device=device),
            slots=ints(-1, 2, device=device),
            positions=ints(0, position, device=device),
        )
        assert (
            torch.equal(got[2 : 2 + real], torch.cat(wanted, 1)[position : position + real])
            and not got[:2].any()
        )
        position, held = position + real, position + certain
    assert all(own[:2].isnan().all() for own in (history, state, log))


def test_numpy_pools_and_out_are_written_in_place():
    (*rows, decay), (x, weights), (history, state, _) = (
        heads(),
        channels(),
        (own.numpy() for own in pools("cpu")),
    )
    outs, whole = [np.full_like(own, 7) for own in (x, rows[2])], np.array([0, 150])
    for start, stop in (0, 2), (2, 151):
        starts, sequences = (
            np.array([0, min(stop, 150) - start]),
            {"slots": np.array([1]), "positions": np.array([start])},
        )
        flatmul.short_convolution(
            x[start:stop], weights, starts, history=history, out=outs[0][start:stop], **sequences
        )
        piece, out = [own[start:stop] for own in rows], outs[1][start:stop]
        assert flatmul.delta_rule(*piece, decay, starts, state=state, out=out, **sequences) is out
    assert_same(outs[0][:150], flatmul.short_convolution(x, weights, whole)[:150])
    assert_same(outs[1][:150], flatmul.delta_rule(*rows, decay, whole)[:150])
    assert all((own[150] == 7).all() for own in outs)


CASES = {
    "delta rule": (heads, lambda starts, *own: ours.delta_rule(*own, starts), recurrence),
    "tiled heads": (
        heads,
        lambda starts, *own: ours.delta_rule(*own, starts, tiled_heads=True),
        lambda *own: recurrence(*own, True),
    ),
    "convolution": (
        channels,
        lambda starts, *own: ours.short_convolution(*own, starts, silu=True),
        convolution,
    ),
    "rotation and back": (
        lambda: [heads()[2], heads()[2][0, 0]],
        lambda _, x, factors: ours.hadamard(ours.hadamard(x, factors, 32).square(), factors, 32, True),
        lambda x, factors: rotation(rotation(x, factors).square(), factors, True),
    ),
    "sigmoid": (lambda: channels()[:1], lambda _, x: ours.activate(x, "sigmoid"), torch.sigmoid),
}


@pytest.mark.parametrize(
    ("name", "compiled"), [*((name, False) for name in CASES), ("delta rule", True), ("convolution", True)]
)
def test_gradients_are_those_of_the_definition_and_change_no_bit(device, name, compiled):
    (make, function, definition), starts = CASES[name], ints(*STARTS, device=device)
    plain = function(starts, *on(device, make()))
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False) if compiled else function
    )
    inputs, exact = ([own.requires_grad_() for own in both] for both in (on(device, make()), doubles(make())))
    y, wanted, seed = function(starts, *inputs), definition(*exact), torch.randn(plain.shape)
    assert torch.equal(y, plain)
    torch.testing.assert_close(y.cpu(), wanted.float())
    for got, own in zip(
        torch.autograd.grad(y, inputs, seed.to(device)),
        torch.autograd.grad(wanted, exact, seed.double()),
        strict=True,
    ):
        assert (got.cpu() - own).norm() <= 1e-5 * own.norm()


def test_no_gradient_passes_through_a_pool():
    (x, weights), (history, *_) = on("cpu", channels()), pools("cpu")

    def step(x):
        return ours.short_convolution(
            x, weights, ints(0, 9), history=history, slots=ints(0), positions=ints(0)
        )

    with pytest.raises(RuntimeError, match="a pool of recurrent states"):
        step(x.requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match="no gradient passes through a pool"):
        torch.compile(step, backend="aot_eager")(x)


def test_no_rows_give_no_rows():
    inputs = [own[:0].requires_grad_() for own in on("cpu", heads()[:5])]
    y = ours.delta_rule(*inputs, torch.zeros(2, HEADS), ints(0))
    assert y.shape == torch.autograd.grad(y.sum(), inputs[2])[0].shape == (0, HEADS, SIZE)


def test_bad_input_is_refused_by_name():
    given = dict(zip(["q", "k", "v", "a", "b", "decay"], heads(), strict=True)) | {"starts": np.array([0, 9])}
    (history, state, log), one = (own.numpy() for own in pools("cpu")), np.array([1])
    pool = {"state": state, "slots": one, "positions": 0 * one}
    for changes, error, words in [
        ({"state": state}, ValueError, "state, slots and positions go together"),
        ({**pool, "log": log}, ValueError, "log, before and after go together"),
        ({"log": log, "before": one, "after": one}, ValueError, "a log needs a state"),
        ({"q": given["q"][0]}, ValueError, r"q must be \[T, key heads, key size\]"),
        ({"q": given["q"][..., :24]}, ValueError, "multiple of 32 up to 256, not 24"),
        ({"v": given["v"][:, :5]}, ValueError, "5 value heads cannot share 2 key heads"),
        ({"a": given["a"].astype("float16")}, ValueError, "delta rule: a"),
        ({"starts": np.array([0.0, 9])}, ValueError, "starts must be integers"),
        ({"starts": one[:0]}, ValueError, r"starts must be \[B \+ 1\]"),
        ({"out": given["q"]}, ValueError, "out must have shape"),
        ({"out": given["v"]}, ValueError, "overlaps"),
        ({**pool, "state": state.astype("float16")}, ValueError, "delta rule: the state"),
        ({**pool, "state": np.broadcast_to(state, state.shape)}, ValueError, "read-only"),
        ({**pool, "slots": 3 * one}, IndexError, "out of range"),
        ({"starts": np.array([0, ROWS + 1])}, IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=words):
            flatmul.delta_rule(**given | changes)
    x, weights = channels()
    with pytest.raises(ValueError, match="1 to 8 taps, not 9"):
        flatmul.short_convolution(x, x[:9], given["starts"])
    with pytest.raises(ValueError, match="needs 3 rows or more, not 2"):
        flatmul.short_convolution(
            x, weights, given["starts"], history=history[:, :2], slots=one, positions=one
        )
    for block, words in (48, "power of two"), (-32, "power of two"), (32, "50 is not whole blocks of 32"):
        with pytest.raises(ValueError, match=words):
            flatmul.hadamard(x, x[0], block)
