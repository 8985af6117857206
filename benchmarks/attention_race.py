#!/usr/bin/env python3
"""Race flatmul's CUDA attention against PyTorch's cuDNN and flash back ends.

    pip install torch
    cargo build --release
    python benchmarks/attention_race.py --mask causal --keys 1024 4096 --queries 1 9 16

There are 24 query heads and 4 KV heads of 128, in bf16. A causal mask ends at the last key.
"""

import argparse
import json
import math
import subprocess
from contextlib import nullcontext
from functools import partial

import torch
from gpu_peers import TOLERANCE, time_calls
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

HEADS, KV_HEADS, HEAD = 24, 4, 128
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def time_peer(peer: str, mask: str, keys: int, queries: int) -> float | None:
    """Microseconds a call, or None if the peer has no such mask. A wrong result is an error."""
    if peer == "flash" and mask == "additive":
        return None
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    q, k, v = draw(1, HEADS, queries, HEAD), draw(1, KV_HEADS, keys, HEAD), draw(1, KV_HEADS, keys, HEAD)
    bias = draw(1, 1, queries, keys) if mask == "additive" else None
    if mask == "causal":
        bias = torch.full((1, 1, queries, keys), -math.inf).to(q).triu(keys - queries + 1)
    reference = scaled_dot_product_attention(
        q.float(), k.float(), v.float(), None if bias is None else bias.float(), enable_gqa=True
    )
    square = mask == "causal" and queries == keys
    if mask == "causal" and (square or peer == "flash"):
        bias = None if square else causal_lower_right(queries, keys)
    attend = partial(scaled_dot_product_attention, q, attn_mask=bias, is_causal=square, enable_gqa=True)
    if peer not in PEERS:
        import flatmul

        own = mask if mask == "causal" else bias
        options = {"scale": HEAD**-0.5, "mask": own, "settled_keys": max(0, keys - queries)}
        attend = partial(flatmul.scaled_dot_product_attention, q, **options)
    # Enough copies that each has left the L2 by its next turn.
    count = max(2, math.ceil(2 * torch.cuda.get_device_properties(0).L2_cache_size / k.nbytes))
    out: Tensor
    with sdpa_kernel(PEERS[peer]) if peer in PEERS else nullcontext():
        micros, out = time_calls([partial(attend, k.clone(), v.clone()) for _ in range(count)])
    error = ((out.float() - reference).norm() / reference.norm()).item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"{peer} is off by {error:.2g} at {keys} keys and {queries} queries")
    return micros


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatmul", default="target/release/flatmul", help="the command to race")
    parser.add_argument("--mask", default="causal", choices=["none", "causal", "additive"])
    parser.add_argument("--keys", type=int, nargs="+", default=[1024, 4096, 16384, 65536])
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 9, 16, 17, 64])
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=[*PEERS, "flatmul-python"])
    args = parser.parse_args()
    for keys in args.keys:
        command = [args.flatmul, "bench", "attention", "--device", "cuda", "--json", "--mask", args.mask]
        command += ["--keys", str(keys), "--queries", ",".join(map(str, args.queries))]
        for line in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines():
            ours = json.loads(line)
            with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
                times = {peer: time_peer(peer, args.mask, keys, ours["ql"]) for peer in args.peers}
            cell = {"mask": args.mask, "kl": keys, "ql": ours["ql"], "flatmul": ours["us"], **times}
            print(json.dumps(cell), flush=True)


if __name__ == "__main__":
    main()
