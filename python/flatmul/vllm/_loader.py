"""Filling a decoder from named tensors: a checkpoint at first, and then whatever a trainer sends, in any order and in any batches."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import Tensor

from .._arrays import FLOATS, type_name
from ..torch._stored import Stored
from . import _names
from ._decoder import EMBEDDING, HEAD, Decoder
from ._matrix import Matrix
from ._shards import take
from ._store import Store

# New weights are taken in whenever this many bytes of them have come.
_WAITING_BYTES = 2 << 30
# Reading and quantizing a piece takes one core, and memory for a few copies of it.
_THREADS = min(os.cpu_count() or 1, 16)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError, RuntimeError) as error:
        raise type(error)(f"{path}: {error}") from None


def _are_floats(tensors: dict[str, Tensor]) -> bool:
    weight = tensors.get("weight", tensors.get("stack"))
    return len(tensors) == 1 and weight is not None and type_name(weight.dtype) in FLOATS


class Loader:
    def __init__(self, decoder: Decoder, store: Store) -> None:
        self._decoder, self._store, self._family = decoder, store, decoder.family
        self._is_tied = self._family.is_tied
        # The tensors of the layers that are not taken in yet.
        self._waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._bytes = 0
        # The tensors that each quantized layer of the checkpoint had. Only with all of them is a later version whole.
        self._needed: dict[str, set[str]] = {}
        self._missing = set(store.vectors)
        self.has_started = False

    def add(self, named: Iterable[tuple[str, Tensor]]) -> None:
        """Until `start`, a checkpoint's tensors only wait, where its files are mapped."""
        try:
            for name, tensor in named:
                self._add(name, tensor.detach())
                if self.has_started and self._bytes > _WAITING_BYTES:
                    self._take_whole_layers()
            if self.has_started:
                self._take_whole_layers()
        except BaseException:
            self._waiting.clear()
            raise
        # The caller may write its tensors again.
        for tensors in self._waiting.values() if self.has_started else ():
            tensors.update({last: own.clone() for last, own in tensors.items()})

    def _add(self, name: str, tensor: Tensor) -> None:
        if (found := _names.split_name(name)) is None:
            return
        layer, last = found
        if _names.is_bias(last):
            for own, bias in _names.biases(layer, last, tensor).items():
                # AutoGPTQ saves a bias of zeros for a layer that has none.
                if own in self._store.vectors or bias.any():
                    self._set_vector(own, bias)
        elif (name := f"{_names.our_path(layer)}.{last}") in self._store.vectors:
            is_converted = self._family.is_qwen3_5 and _names.is_mlx_lms(layer)
            self._set_vector(name, tensor.mT if is_converted and tensor.ndim == 3 else tensor, is_converted)
        else:
            self._waiting[layer][last] = tensor.cpu()
            self._bytes += tensor.nbytes

    def _set_vector(self, name: str, tensor: Tensor, has_one_added: bool = False) -> None:
        if name not in self._store.vectors:
            raise ValueError(f"the model has no {name}")
        vector = self._store.vectors[name]
        if tensor.shape != vector.shape:
            raise ValueError(f"{name} must have shape {vector.shape}, not {tuple(tensor.shape)}")
        if vector.target is not None:
            own = take(tensor, vector.rows).to(self._store.like)
            vector.target.copy_(own.float() + 1 if vector.adds_one and not has_one_added else own)
        self._missing.discard(name)

    def start(self) -> None:
        """Takes in the checkpoint, which must have every weight."""
        layers, self._waiting = self._waiting, defaultdict(dict)
        by_path = {_names.our_path(layer): own for layer, own in layers.items()}
        head, embedding = by_path.get(HEAD), by_path.get(EMBEDDING)
        # As in transformers, a head that differs from the embedding is not tied to it, whatever the config says.
        if self._is_tied and head and embedding:
            self._is_tied = head.keys() == embedding.keys() and all(
                own.dtype == embedding[last].dtype and torch.equal(own, embedding[last])
                for last, own in head.items()
            )
        self._needed = {layer: set(own) for layer, own in layers.items() if not _are_floats(own)}
        self._begin(self._readers(layers))

    def start_with(self, read: Callable[[Matrix, int], Stored]) -> None:
        """Takes what `read` gives for each part of each matrix, in the place of a checkpoint."""
        for name, vector in self._store.vectors.items():
            self._set_vector(
                name, torch.full(vector.shape, float(name.endswith(".weight") and not vector.adds_one))
            )
        self._begin(
            {
                path: lambda matrix=matrix, index=index: read(matrix, index)  # type: ignore[misc]
                for matrix in self._store.matrices
                for path, index, _ in matrix.pieces()
                if path != HEAD or not self._is_tied
            }
        )

    def _begin(self, readers: dict[str, Callable[[], Stored]]) -> None:
        decoder, matrices = self._decoder, self._store.matrices
        if self._is_tied:
            decoder.head.parts[0].path = EMBEDDING
            if decoder.ranks.count == 1:
                matrices.remove(decoder.head)
                decoder.head = decoder.embedding
        lacking = [path for own in matrices for path, _, _ in own.pieces() if path not in readers]
        if lacking := lacking + sorted(self._missing):
            raise ValueError(f"the checkpoint lacks {lacking[0]}, among {len(lacking)} layers")
        self._load(readers)
        self.has_started = True

    def _take_whole_layers(self) -> None:
        def is_whole(layer: str, tensors: dict[str, Tensor]) -> bool:
            return _are_floats(tensors) or tensors.keys() >= self._needed.get(layer, self._planes(layer))

        whole = [layer for layer, tensors in self._waiting.items() if is_whole(layer, tensors)]
        self._bytes = 0
        self._load(self._readers({layer: self._waiting.pop(layer) for layer in whole}))

    def _usual(self, layer: str) -> dict[str, object]:
        """The settings of stored tensors that are sent for a layer which was quantized here."""
        path = _names.our_path(layer).replace(".experts.", ".experts.{}.").replace("gate_up", "gate")
        path = EMBEDDING if self._is_tied and path == HEAD else path
        schemes = (part.scheme for own in self._store.matrices for part in own.parts if part.path == path)
        return asdict(scheme) if (scheme := next(schemes, None)) else {}

    def _planes(self, layer: str) -> set[str]:
        usual = self._usual(layer)
        return {"weight", "scales", *(["biases"] if usual["mode"] == "affine" else [])} if usual else set()

    def _readers(self, layers: dict[str, dict[str, Tensor]]) -> dict[str, Callable[[], Stored]]:
        readers = {}
        for layer, tensors in layers.items():
            config = self._store.options.checkpoint or ({} if _are_floats(tensors) else self._usual(layer))
            with _naming(layer):
                readers.update(_names.pieces(layer, tensors, config, self._family.is_gpt_oss))
        if self._is_tied and HEAD in readers:
            readers.setdefault(EMBEDDING, readers.pop(HEAD))
        return readers

    def _load(self, readers: dict[str, Callable[[], Stored]]) -> None:
        jobs = {
            matrix: [(matrix, index, path) for path, index, _ in matrix.pieces() if path in readers]
            for matrix in self._store.matrices
        }
        if unknown := readers.keys() - {path for own in jobs.values() for _, _, path in own}:
            raise ValueError(f"the model has no layer {min(unknown)}")

        def share(job: tuple[Matrix, int, str]) -> Stored:
            matrix, index, path = job
            with _naming(path):
                return matrix.share(index, path, readers[path]())

        # A few matrices at a time keep the threads busy, and bound the host's memory.
        waves: list[list[Matrix]] = [[]]
        for matrix in filter(jobs.__getitem__, jobs):
            if sum(len(jobs[own]) for own in waves[-1]) >= 2 * _THREADS:
                waves.append([])
            waves[-1].append(matrix)
        with ThreadPoolExecutor(_THREADS) as pool:
            for wave in waves:
                for matrix, shares in [(own, pool.map(share, jobs[own])) for own in wave]:
                    found = dict(zip((path for _, _, path in jobs[matrix]), shares, strict=True))
                    with _naming(next(iter(found))):
                        matrix.load(found)
