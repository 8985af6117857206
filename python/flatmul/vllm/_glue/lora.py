"""vLLM's manager reads adapters and gives them slots. Here it hands them to the decoder, in the place of layers of its own."""

from typing import Any

import numpy as np
import torch

from .._adapters import Adapters, Pair


def adopt(manager: Any, adapters: Adapters) -> Any:
    def keep(model: Any) -> None:
        """vLLM would round the scaling into B, which a trainer does not."""
        model.pairs = {path: Pair(own.lora_a, own.lora_b, own.scaling) for path, own in model.loras.items()}
        adapters.check(model.pairs)

    def choose(mapping: Any) -> None:
        ids, numbers = manager.lora_index_to_id, np.asarray(mapping.index_mapping)
        slots = np.full(len(numbers), len(ids), np.int32)
        for slot, own in enumerate(ids):
            slots[numbers == own] = slot
        # `list_adapters` leaves alone the order in which they were last used.
        known = manager.list_adapters()
        adapters.choose([None if own is None else known[own].pairs for own in ids], torch.from_numpy(slots))

    manager._create_merged_loras_inplace, manager.set_adapter_mapping = keep, choose
    return manager
