"""Deciding what becomes of each module of a model, and then replacing them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._scheme import Scheme
from . import _angles, _recognize, _transformers
from ._experts import STACKS, Arrangement, QuantizedExperts, router_class
from ._linear import DenseLinear, QuantizedEmbedding, QuantizedLinear
from ._prepared import Prepared
from ._weights import QuantizedWeights

# Where a module keeps the hooks that run around its calls.
_CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)

Matrices = dict[str, tuple[Prepared, Tensor | None]]
"""The prepared weights and the bias of each of a module's matrices, by the name of its parameter."""


@dataclass(frozen=True)
class Settings:
    scheme: Scheme
    # That of heads, embeddings and routers.
    head_scheme: Scheme
    precision: str | None
    keep_float: Callable[[str], bool] | None

    @staticmethod
    def of(
        group_size: int | None,
        bits: int | None,
        mode: str,
        head_bits: int | None,
        precision: str | None,
        keep_float: Callable[[str], bool] | None,
    ) -> "Settings":
        scheme = Scheme.of(group_size, bits, mode)
        if precision not in (None, "exact", "high", "fast"):
            raise ValueError(f"precision is 'exact', 'high' or 'fast', not {precision!r}")
        alike = head_bits in (None, scheme.bits)
        head = scheme if alike else Scheme.of(max(scheme.group_size, 32), head_bits, "affine")
        return Settings(scheme, head, precision, keep_float)


def bias_name(parameter: str) -> str:
    return "bias" if parameter == "weight" else f"{parameter}_bias"


@dataclass
class Target:
    """A module with matrices."""

    # A module that is used in several places has several.
    names: list[str]
    kind: type[QuantizedWeights]
    # For each matrix by the name of its parameter: its scheme, which is None for floats, and the others that it loads.
    schemes: dict[str, tuple[Scheme | None, ...]]
    transposed: bool = False
    renormalize: bool | None = None
    arrangement: Arrangement | None = None

    def ours(self, parameter: str, floats: Tensor) -> Tensor:
        """A parameter of the float model, as our layers take it."""
        if self.arrangement:
            return self.arrangement.ours(parameter, floats)
        return floats.T if self.transposed and parameter == "weight" else floats

    def prepared(self, parameter: str, floats: Tensor) -> Prepared:
        return Prepared(self.schemes[parameter][0], {"weight": self.ours(parameter, floats.detach())})

    def bias(self, parameter: str, old: nn.Module) -> Tensor | None:
        bias = getattr(old, bias_name(parameter), None)
        return None if bias is None else self.ours(bias_name(parameter), bias)

    def build(self, old: Any, matrices: Matrices, precision: str | None) -> nn.Module:
        layers: list[Any] = []
        for parameter, (prepared, bias) in matrices.items():
            layers.append(self.kind._holding(prepared, bias, precision))
            layers[-1]._other_schemes = tuple(
                own for own in self.schemes[parameter][1:] if own != prepared.scheme
            )
        if self.arrangement:
            return QuantizedExperts(layers[0], layers[1], self.arrangement)
        (new,) = layers
        new._transposed = self.transposed
        if self.renormalize is not None:
            new.top_k, new.renormalize = old.top_k, self.renormalize
        if self.kind is QuantizedEmbedding:
            new.padding_idx, new.embed_scale = old.padding_idx, getattr(old, "embed_scale", None)
        return new


def _heads(model: nn.Module) -> set[int]:
    """The ids of the layers that give a score for each token of a vocabulary."""
    tables = [own for own in model.modules() if isinstance(own, nn.Embedding)]
    linears = [(name, own) for name, own in model.named_modules() if isinstance(own, nn.Linear)]
    heads = [own.get_output_embeddings() for own in _transformers.models_in(model)]
    heads += [own for name, own in linears if name.rpartition(".")[2] == "lm_head"]
    heads += [own for _, own in linears if any(own.weight is table.weight for table in tables)]
    if not _transformers.models_in(model):
        heads += [
            own
            for _, own in linears[-1:]
            if any(own.out_features == table.num_embeddings for table in tables)
        ]
    # peft wraps a layer in one of its own.
    return {id(getattr(own, "base_layer", getattr(own, "original_module", own))) for own in heads}


def _trained_by_peft(model: nn.Module) -> set[int]:
    """The ids of the modules within adapters and trainable copies of layers, and of those whose parameters peft adapts."""
    found: set[int] = set()
    for wrapper in model.modules():
        if {"base_layer", "original_module"} & wrapper._modules.keys():
            frozen = () if hasattr(wrapper, "parameter_name") else ("base_layer", "original_module")
            others = (own for name, own in wrapper.named_children() if name not in frozen)
            found.update(id(module) for own in others for module in own.modules())
    return found


def _replace(model: nn.Module, names: list[str], make: Callable[[nn.Module], nn.Module]) -> None:
    old = model.get_submodule(names[0])
    new = make(old).train(old.training)
    # The very same dictionaries move over, so the hooks' handles can still remove them.
    vars(new).update({name: getattr(old, name) for name in _CALL_HOOKS})
    for name in names:
        model.set_submodule(name, new)


def _as_dense(old: nn.Module) -> nn.Module:
    old.__class__ = DenseLinear
    return old


def _qwen3_5_replacement(module: nn.Module) -> Callable[[nn.Module], nn.Module] | None:
    if not type(module).__module__.startswith(
        ("transformers.models.qwen3_5.", "transformers.models.qwen3_5_moe.")
    ):
        return None
    from ._qwen3_5 import replacement

    return replacement(module)


class Plan:
    """Every decision about a model, made before anything in it changes. It reads no weights.

    It holds names and no layers, so that each layer's floats are freed as soon as it is replaced.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.settings = settings
        self.targets: list[Target] = []
        self.others: list[tuple[list[str], Callable[[nn.Module], nn.Module]]] = []
        # The matrices that stay floats against the caller's wish, and the layers that are already quantized otherwise.
        self.unfit: list[str] = []
        self.conflicts: list[str] = []
        places: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            places.setdefault(module, []).append(name)
        heads, trained = _heads(model), _trained_by_peft(model)
        with torch.no_grad():
            for module, names in places.items():
                if id(module) in trained:
                    if type(module) is nn.Linear:
                        self.others.append((names, _as_dense))
                elif isinstance(module, QuantizedLinear):
                    wanted = self._schemes(names, module.in_features, id(module) in heads)[0]
                    if (module.prepared.scheme, module.precision) != (wanted, settings.precision):
                        self.conflicts.append(names[0])
                elif module is not model and not any(
                    names[0].startswith(f"{own.names[0]}.") for own in self.targets[-1:]
                ):
                    self._decide(module, names, id(module) in heads)

    def _schemes(
        self, names: list[str], inputs: int, is_head: bool, part: str = ""
    ) -> tuple[Scheme | None, ...]:
        settings = self.settings
        wanted = settings.head_scheme if is_head else settings.scheme
        if settings.keep_float and any(map(settings.keep_float, names)):
            return (None,)
        if inputs % wanted.group_size:
            self.unfit.append(names[0] + part)
            return (None,)
        # A head also loads from a model that was saved with all its layers alike.
        return (wanted,) if inputs % settings.scheme.group_size else (wanted, settings.scheme)

    def _decide(self, module: Any, names: list[str], is_head: bool) -> None:
        """Release 0.1.0 quantized only nn.Linear. So all other kinds also load the floats that it saved for them."""
        if type(module) is nn.Linear and _recognize.is_plain(module):
            self.targets.append(
                Target(names, QuantizedLinear, {"weight": self._schemes(names, module.in_features, is_head)})
            )
        elif _recognize.is_conv1d(module) and _recognize.is_plain(module):
            schemes = {"weight": (*self._schemes(names, len(module.weight), is_head), None)}
            self.targets.append(Target(names, QuantizedLinear, schemes, transposed=True))
        elif _recognize.is_embedding(module):
            # A table of floats has the same bits in any batch already, so it stays torch's.
            if module.embedding_dim % self.settings.head_scheme.group_size == 0:
                wanted = self._schemes(names, module.embedding_dim, True)
                if wanted[0]:
                    self.targets.append(Target(names, QuantizedEmbedding, {"weight": (*wanted, None)}))
        elif (renormalize := _recognize.renormalizes(module)) is not None:
            schemes = {"weight": (*self._schemes(names, module.weight.shape[1], True), None)}
            self.targets.append(
                Target(names, router_class(module.__class__), schemes, renormalize=renormalize)
            )
        elif arrangement := _recognize.arrangement(module):
            inputs = {
                name: getattr(module, name).shape[1 if arrangement.transposed else 2] for name in STACKS
            }
            schemes = {
                name: (*self._schemes(names, inputs[name], False, f".{name}"), None) for name in STACKS
            }
            self.targets.append(Target(names, QuantizedWeights, schemes, arrangement=arrangement))
        elif _angles.is_rotary(module):
            self.others.append((names, _angles.as_rotary))
        elif make := _recognize.row_wise(module) or _qwen3_5_replacement(module):
            self.others.append((names, make))

    def apply(
        self, model: nn.Module, ready: Callable[[Target, nn.Module], Matrices | None] = lambda *_: None
    ) -> None:
        """Replaces the modules. `ready` gives a target's matrices, unless they are to be made from its floats."""
        # Matrices that are one parameter, and get one scheme, are prepared once.
        ties = {
            (target.names[0], name): (
                id(getattr(model.get_submodule(target.names[0]), name)),
                schemes[0],
                target.transposed,
            )
            for target in self.targets
            for name, schemes in target.schemes.items()
        }
        made: dict[object, Prepared] = {}

        def from_floats(target: Target, old: nn.Module) -> Matrices:
            for name in target.schemes:
                if (tie := ties[target.names[0], name]) not in made:
                    made[tie] = target.prepared(name, getattr(old, name))
            return {
                name: (made[ties[target.names[0], name]], target.bias(name, old)) for name in target.schemes
            }

        with torch.no_grad():
            for target in self.targets:

                def make(old: nn.Module, target: Target = target) -> nn.Module:
                    return target.build(
                        old, ready(target, old) or from_floats(target, old), self.settings.precision
                    )

                _replace(model, target.names, make)
            for names, other in self.others:
                _replace(model, names, other)
