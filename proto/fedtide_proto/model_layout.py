"""How a model's named tensors map onto the flat vectors that strategies and the wire work with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from fedtide_proto.errors import InputError

Role = Literal["parameters", "float_buffers", "int_buffers", "frozen"]


class ModelState(NamedTuple):
    """Everything in a model that training can change, as three flat vectors."""

    parameters: Tensor
    """Trainable parameters: the only part that is amplified or corrected."""
    float_buffers: Tensor
    """Float buffers, such as BatchNorm's running variance."""
    int_buffers: Tensor
    """Integer and bool buffers, as int64."""

    def to(self, dtype: torch.dtype) -> "ModelState":
        return ModelState(self.parameters.to(dtype), self.float_buffers.to(dtype), self.int_buffers)


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of the model. Tied tensors share a slot, which then has several names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{'='.join(self.names)} {dtype}{list(self.shape)} ({self.role})"


@dataclass(frozen=True)
class Layout:
    """A model's slots, in `state_dict` order."""

    slots: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        tied: dict[int, tuple[Tensor, list[str]]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor) or tensor.is_complex() or nn.parameter.is_lazy(tensor):
                raise InputError(
                    f"The model's {name!r} is not a real tensor of known shape. Fedtide cannot average "
                    "extra state, complex numbers or lazy modules that have not yet seen an input."
                )
            tied.setdefault(id(tensor), (tensor, []))[1].append(name)
        slots = (TensorSpec(tuple(names), tuple(t.shape), t.dtype, _role(t)) for t, names in tied.values())
        layout = cls(tuple(slots))
        if not layout.size("parameters"):
            raise InputError("The model has no trainable parameters. Leave at least one unfrozen.")
        return layout

    def having(self, role: Role) -> list[TensorSpec]:
        return [slot for slot in self.slots if slot.role == role]

    def size(self, role: Role) -> int:
        return sum(slot.size for slot in self.having(role))

    @cached_property
    def dtype(self) -> torch.dtype:
        """The precision in which models and updates travel. Half precision would lose small steps."""
        wide = any(slot.dtype == torch.float64 and slot.role != "frozen" for slot in self.slots)
        return torch.float64 if wide else torch.float32

    def describe(self) -> list[str]:
        """A line per slot. Two models can be trained together if their descriptions are equal."""
        return [str(slot) for slot in self.slots]

    def pack(self, state: Mapping[str, Tensor]) -> ModelState:
        """Copy a `state_dict` into flat vectors on the CPU, in travelling precision."""
        return ModelState(
            self._flatten(state, "parameters", self.dtype),
            self._flatten(state, "float_buffers", self.dtype),
            self._flatten(state, "int_buffers", torch.int64),
        )

    def frozen(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters that training never changes, under the first name of each."""
        slots = self.having("frozen")
        return {slot.names[0]: state[slot.names[0]].detach().to("cpu", slot.dtype) for slot in slots}

    def views(self, vector: Tensor, role: Role) -> Iterator[tuple[TensorSpec, Tensor]]:
        """Each slot of a role with its part of `vector`, shaped but neither copied nor cast."""
        slots = self.having(role)
        for slot, part in zip(slots, vector.split([slot.size for slot in slots]), strict=True):
            yield slot, part.view(slot.shape)

    def unpack(self, weights: ModelState, frozen: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A `state_dict` with the model's own names, shapes and dtypes, copied only where cast."""
        parts = {
            **dict(self.views(weights.parameters, "parameters")),
            **dict(self.views(weights.float_buffers, "float_buffers")),
            **dict(self.views(weights.int_buffers, "int_buffers")),
            **{slot: frozen[slot.names[0]] for slot in self.having("frozen")},
        }
        return {name: parts[slot].to(slot.dtype) for slot in self.slots for name in slot.names}

    def _flatten(self, state: Mapping[str, Tensor], role: Role, dtype: torch.dtype) -> Tensor:
        vector = torch.empty(self.size(role), dtype=dtype)
        for slot, part in self.views(vector, role):
            part.copy_(state[slot.names[0]].detach())
        return vector


def _role(tensor: Tensor) -> Role:
    if isinstance(tensor, nn.Parameter):
        return "parameters" if tensor.requires_grad else "frozen"
    return "float_buffers" if tensor.is_floating_point() else "int_buffers"
