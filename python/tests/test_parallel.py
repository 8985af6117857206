"""Layers across processes, over gloo."""

import multiprocessing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from flatmul.torch import ColumnParallelLinear, QuantizedLinear, RowParallelLinear
from torch import nn


def check(rank, ranks, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), ranks, rank)
    torch.manual_seed(0)
    for dtype, scheme in (torch.float32, {"bits": 3, "group_size": 32}), (torch.bfloat16, {"mode": "mxfp4"}):
        # Neither 7 groups nor 6 are whole shares for four ranks, and the last of the 6 is short.
        up, down = (
            QuantizedLinear.from_linear(nn.Linear(*sizes, dtype=dtype), **scheme)
            for sizes in [(64, 224), (224, 170)]
        )
        x = torch.randn(9, 64, dtype=dtype)
        column, row = (
            ColumnParallelLinear(up, gather_output=False),
            RowParallelLinear(down, input_is_parallel=True),
        )
        y = row(column(x))
        assert row.shard.in_features == column.shard.out_features < 224
        torch.testing.assert_close(y, down(up(x)))
        assert torch.equal(torch.cat([row(column(piece)) for piece in x.split([1, 3, 5])]), y)
        assert torch.equal(RowParallelLinear(down)(up(x)), y)
        assert torch.equal(ColumnParallelLinear(down)(up(x)), down(up(x)))
        assert all(torch.equal(theirs, y) for theirs in row._from_all(y))
        for layer in RowParallelLinear(down), ColumnParallelLinear(down):
            hidden = up(x).requires_grad_()
            with pytest.raises(RuntimeError, match="no gradients"):
                (hidden.sum() + layer(hidden).sum()).backward()
    with pytest.raises(ValueError, match="too few"):
        RowParallelLinear(QuantizedLinear.from_linear(nn.Linear(64, 8)))
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_result_of_one_process_at_any_batch_size(ranks, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["flatmul.torch", "torch._dynamo"])
    processes = [
        context.Process(target=check, args=(rank, ranks, tmp_path / "store")) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks
