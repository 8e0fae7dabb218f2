"""How a model's named tensors map onto the flat vectors that strategies and the wire work with."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, Self, cast, get_args

import torch
from torch import Tensor

from fedtide_proto.errors import MalformedError

Role = Literal["parameters", "float_buffers", "int_buffers", "frozen"]
Origin = Literal["built", "first use", "attribute", "number"]
"""Where a tensor comes from.

built       It is in the `state_dict` of the model as the task builds it.
first use   It is in the `state_dict`, and gets its shape in `forward`.
attribute   It is a non-persistent buffer or a plain tensor, which no `state_dict` holds.
number      It is a module's plain Python number.
"""

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
}
_DESCRIPTION = re.compile(
    rf"(.+) ({'|'.join(DTYPES)})\[((?:\d+(?:, \d+)*)?)\] "
    rf"\((personal )?({'|'.join(get_args(Role))})(?:, ({'|'.join(get_args(Origin))}))?\)"
)


class ModelState(NamedTuple):
    """Everything in a model that training can change, as three flat vectors."""

    parameters: Tensor
    """Trainable parameters: the only part that is amplified or corrected."""
    float_buffers: Tensor
    """Float buffers, such as BatchNorm's running variance, and other floats that `forward` changes."""
    int_buffers: Tensor
    """Integer and bool buffers, as int64. Then, for each of `Layout.deferred`, 1 if it has a value."""

    def to(self, dtype: torch.dtype) -> "ModelState":
        return ModelState(self.parameters.to(dtype), self.float_buffers.to(dtype), self.int_buffers)


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of the model. Tied tensors share a spec, which then has several names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    origin: Origin = "built"
    personal: Role | None = None
    """Its role at a site, if each site trains and keeps its own. To the server it is then frozen."""

    def matches(self, pattern: str) -> bool:
        """Whether a shell pattern names this tensor, or a module that holds it."""
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in self.names)

    @property
    def saved(self) -> bool:
        """Whether a `state_dict` holds it."""
        return self.origin in ("built", "first use")

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        origin = "" if self.origin == "built" else f", {self.origin}"
        role = f"personal {self.personal}" if self.personal else self.role
        return f"{'='.join(self.names)} {dtype}{list(self.shape)} ({role}{origin})"


@dataclass(frozen=True)
class Layout:
    """A model's tensor specs, in `state_dict` order, with the deferred ones last."""

    specs: tuple[TensorSpec, ...]

    @classmethod
    def parse(cls, description: Sequence[str]) -> Self:
        """The inverse of `describe`."""
        specs = []
        for line in description:
            if not (match := _DESCRIPTION.fullmatch(line)):
                raise MalformedError(f"{line!r:.100} does not describe a tensor")
            names, dtype, sizes, personal, role, origin = match.groups()
            shape = tuple(int(size) for size in sizes.split(", ") if size)
            kind = cast(Role, role), cast(Origin, origin or "built")
            spec = TensorSpec(tuple(names.split("=")), shape, DTYPES[dtype], *kind)
            specs.append(replace(spec, role="frozen", personal=spec.role) if personal else spec)
        return cls(tuple(specs))

    def having(self, role: Role) -> list[TensorSpec]:
        return [spec for spec in self.specs if spec.role == role]

    @cached_property
    def deferred(self) -> list[TensorSpec]:
        """The tensors that have no value until a client has trained. Until then, they stay as built."""
        return [spec for spec in self.specs if spec.origin != "built"]

    @cached_property
    def personal(self) -> list[TensorSpec]:
        return [spec for spec in self.specs if spec.personal]

    def keeping(self, patterns: Sequence[str]) -> "Layout":
        """The layout in which sites keep the tensors that these patterns match, unless those are frozen."""
        kept = [spec for spec in self.specs if spec.role != "frozen" and any(map(spec.matches, patterns))]
        personal = {spec: replace(spec, role="frozen", personal=spec.role) for spec in kept}
        return Layout(tuple(personal.get(spec, spec) for spec in self.specs))

    @cached_property
    def whole(self) -> "Layout":
        """The layout that a site trains, in which personal tensors are like any other."""
        return Layout(tuple(replace(s, role=s.personal or s.role, personal=None) for s in self.specs))

    def join(self, shared: ModelState, personal: Mapping[str, Tensor]) -> ModelState:
        """The state in the `whole` layout."""
        if not self.personal:
            return shared
        return self.whole.pack({**personal, **{s.names[0]: own for s, own in self.values(shared).items()}})

    def split(self, whole: ModelState) -> tuple[ModelState, dict[str, Tensor]]:
        """The inverse of `join`."""
        values = {spec.names[0]: own for spec, own in self.whole.values(whole).items()}
        return self.pack(values), {spec.names[0]: values[spec.names[0]] for spec in self.personal}

    def size(self, role: Role) -> int:
        flags = len(self.deferred) if role == "int_buffers" else 0
        return sum(spec.size for spec in self.having(role)) + flags

    @cached_property
    def dtype(self) -> torch.dtype:
        """The precision in which models and updates travel. Half precision would lose small steps."""
        trained = (spec for spec in self.specs if (spec.personal or spec.role) != "frozen" and spec.saved)
        wide = any(spec.dtype == torch.float64 for spec in trained)
        return torch.float64 if wide else torch.float32

    def describe(self) -> list[str]:
        """A line per tensor. Two models can be trained together if their descriptions are equal."""
        return [str(spec) for spec in self.specs]

    def pack(self, tensors: Mapping[str, Tensor]) -> ModelState:
        """Copy a model's dense tensors into flat vectors on the CPU, in travelling precision."""
        return ModelState(self._flatten(tensors, "parameters", self.dtype), *self.pack_buffers(tensors))

    def pack_buffers(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The float and the integer vector of `pack`."""
        integers = self._flatten(tensors, "int_buffers", torch.int64)
        for place, spec in enumerate(self.deferred, -len(self.deferred)):
            integers[place] = _has_value(spec, tensors)
        return self._flatten(tensors, "float_buffers", self.dtype), integers

    def frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that training never changes, under the first name of each."""
        specs = self.having("frozen")
        return {spec.names[0]: tensors[spec.names[0]].detach().to("cpu", spec.dtype) for spec in specs}

    def views(self, vector: Tensor, role: Role) -> Iterator[tuple[TensorSpec, Tensor]]:
        """Each tensor spec of a role with its part of `vector`, shaped but neither copied nor cast."""
        specs = self.having(role)
        flags = len(self.deferred) if role == "int_buffers" else 0
        for spec, part in zip(specs, vector.split([*(spec.size for spec in specs), flags]), strict=False):
            yield spec, part.view(spec.shape)

    def values(self, state: ModelState) -> dict[TensorSpec, Tensor]:
        """The views of all three vectors, without the deferred tensors that have no value yet."""
        parts = {
            **dict(self.views(state.parameters, "parameters")),
            **dict(self.views(state.float_buffers, "float_buffers")),
            **dict(self.views(state.int_buffers, "int_buffers")),
        }
        for place, spec in enumerate(self.deferred, -len(self.deferred)):
            if not state.int_buffers[place]:
                del parts[spec]
        return parts

    def unpack(self, state: ModelState, frozen: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The dense tensors of a `state_dict`, in the model's own dtypes, copied only where cast."""
        parts = self.values(state) | {spec: frozen[spec.names[0]] for spec in self.having("frozen")}
        specs = [spec for spec in self.specs if spec.saved and spec in parts]
        return {name: parts[spec].to(spec.dtype) for spec in specs for name in spec.names}

    def attributes(self, state: ModelState) -> dict[TensorSpec, Tensor]:
        """What `unpack` leaves out, because no `state_dict` holds it."""
        return {spec: value.to(spec.dtype) for spec, value in self.values(state).items() if not spec.saved}

    def _flatten(self, tensors: Mapping[str, Tensor], role: Role, dtype: torch.dtype) -> Tensor:
        vector = torch.zeros(self.size(role), dtype=dtype)
        for spec, part in self.views(vector, role):
            if spec.origin == "built" or _has_value(spec, tensors):
                part.copy_(tensors[spec.names[0]].detach())
        return vector


def _has_value(spec: TensorSpec, tensors: Mapping[str, Tensor]) -> bool:
    return spec.names[0] in tensors and tensors[spec.names[0]].shape == spec.shape
