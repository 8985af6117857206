"""Qwen3.5's recurrent layer on our kernels. Its state lies in transformers' cache, in the form that transformers gives it."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _rowwise
from ._recurrent import delta_rule, short_convolution, whole_delta_rule


def _starts(rows: Tensor) -> Tensor:
    """Those of the sequences of `rows` `[B, T, ..]`, once they lie end to end."""
    return torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device) * rows.shape[1]


def _padding_first(real: Tensor) -> Tensor:
    """The order of each sequence's rows in which its tokens come last, with no padding between them."""
    return real.to(torch.uint8).argsort(dim=1, stable=True)


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    return rows.gather(1, order[:, :, None].expand_as(rows))


class ShortConvolution(nn.Module):
    """It has the `weight` of the `nn.Conv1d` that it was, `[C, 1, taps]`."""

    weight: nn.Parameter

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        return short_convolution(x.flatten(0, 1), self.weight[:, 0].T, starts, silu=True).view(x.shape)


class GatedNorm(nn.Module):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return _rowwise.gate(gate, _rowwise.norm(x, self.weight, self.variance_epsilon))


class GatedDeltaNet(nn.Module):
    """A layer of transformers becomes this by a change of its class, so it has that layer's attributes.

    Padding is moved in front of each sequence and skipped. So wherever it lies, it neither fills the convolution's window
    nor decays the state.
    """

    layer_idx: int
    num_k_heads: int
    num_v_heads: int
    key_dim: int
    value_dim: int
    A_log: nn.Parameter
    dt_bias: nn.Parameter
    conv1d: ShortConvolution
    norm: GatedNorm
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_a: nn.Module
    in_proj_b: nn.Module
    out_proj: nn.Module

    def _convolve(self, raw: Tensor, real: Tensor | None, cache: Any, packed: Tensor | None) -> Tensor:
        """The cache has the last inputs, as `[B, C, count]`. They go between the padding and the new tokens."""
        length = raw.shape[1]
        earlier = None if cache is None else cache.get_conv_state(self.layer_idx)
        if real is not None:
            raw = torch.where(real[:, :, None], raw, 0)
        if earlier is not None:
            raw = torch.cat([earlier.mT, raw], 1)
            if real is not None:
                raw = _in_order(
                    raw, _padding_first(nn.functional.pad(real, (earlier.shape[2], 0), value=True))
                )
                earlier.copy_(raw.detach()[:, :-length].mT)
        if cache is not None:
            taps = self.conv1d.weight.shape[2]
            cache.update_conv_state(raw.detach()[:, -length:].mT, self.layer_idx, conv_kernel_size=taps)
        return self.conv1d(raw, _starts(raw) if packed is None else packed)[:, -length:]

    def _advance(
        self, rows: list[Tensor], real: Tensor | None, state: Tensor | None, packed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs for the convolved rows and their two gates, and the state after them. A given `state` is written."""
        (mixed, a, b), starts = (own.flatten(0, 1) for own in rows), _starts(rows[0])
        q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], 1)
        q, k = (own.unflatten(1, (self.num_k_heads, -1)) for own in (q, k))
        v, decay = v.unflatten(1, (self.num_v_heads, -1)), torch.stack([self.A_log, self.dt_bias])
        if state is None:
            # The keys of padding are zeros, and so they leave a new state as it is.
            y, state = whole_delta_rule(q, k, v, a, b, decay, starts if packed is None else packed, False)
            return y.unflatten(0, rows[0].shape[:2]), state.detach()
        slots = torch.arange(len(state), dtype=torch.int32, device=state.device)
        if real is not None:
            # Each sequence becomes two, of which the first is its padding and has no slot.
            firsts = torch.stack([starts[:-1], starts[1:] - real.sum(1, dtype=torch.int32)], 1)
            starts = torch.cat([firsts.flatten(), starts[-1:]])
            slots = torch.stack([torch.full_like(slots, -1), slots], 1).flatten()
        # Any position but 0 continues a state.
        y = delta_rule(
            q, k, v, a, b, decay, starts, state=state, slots=slots, positions=torch.ones_like(slots)
        )
        return y.unflatten(0, rows[0].shape[:2]), state

    def _advance_recorded(self, rows: list[Tensor], real: Tensor | None, state: Any, cache: Any) -> Tensor:
        """For assisted generation, whose cache keeps the state after each of the last tokens, to take those back."""
        length = rows[0].shape[1]
        apart = min(cache.get_recurrent_states_to_keep(self.layer_idx), length - 1)
        sizes, outputs, states = [length - apart] + [1] * apart, [], []
        masks = [None] * len(sizes) if real is None else real.split(sizes, 1)
        for mask, *piece in zip(masks, *(own.split(sizes, 1) for own in rows), strict=True):
            y, state = self._advance(piece, mask, None if state is None else state.clone())  # type: ignore[arg-type]
            outputs.append(y)
            states.append(state)
        cache.update_recurrent_state(states, self.layer_idx)
        return torch.cat(outputs, 1)

    def forward(
        self, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        x, real, order, packed = hidden_states, None, None, options.get("cu_seq_lens_q")
        if packed is not None and (cache is not None or attention_mask is not None):
            raise ValueError("sequences that cu_seq_lens_q packs take use_cache=False, and no attention_mask")
        if attention_mask is not None:
            order = _padding_first(attention_mask.bool())
            x, real = _in_order(x, order), attention_mask.bool().gather(1, order)
        # This comes first, since the cache counts a layer as started once it has the convolution's inputs.
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        rows = [
            self._convolve(self.in_proj_qkv(x), real, cache, packed),
            self.in_proj_a(x),
            self.in_proj_b(x),
        ]
        if cache is not None and cache.is_recording_past(self.layer_idx):
            y = self._advance_recorded(rows, real, state, cache)
        else:
            y, last = self._advance(rows, real, state, packed)
            if cache is not None and state is None:
                cache.update_recurrent_state(last, self.layer_idx)
        y = self.out_proj(self.norm(y, self.in_proj_z(x).view(y.shape)).flatten(2))
        return y if order is None else _in_order(y, order.argsort(1))
