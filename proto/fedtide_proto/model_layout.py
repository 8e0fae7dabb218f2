"""How a model's named tensors map onto the flat vectors that strategies and the wire work with."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, Self, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn

from fedtide_proto.errors import InputError, MalformedError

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
SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}
_DESCRIPTION = re.compile(
    rf"(.+) ({'|'.join(DTYPES)})\[((?:\d+(?:, \d+)*)?)\] "
    rf"\(({'|'.join(get_args(Role))})(?:, ({'|'.join(get_args(Origin))}))?\)"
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
        return f"{'='.join(self.names)} {dtype}{list(self.shape)} ({self.role}{origin})"


@dataclass(frozen=True)
class Layout:
    """A model's tensor specs, in `state_dict` order, with the deferred ones last."""

    specs: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """The layout of a model as it stands. What its `forward` will change is not known here."""
        parameters = {id(parameter) for parameter in model.parameters()}
        tied: dict[tuple[int, int], TensorSpec] = {}
        state = model.state_dict(keep_vars=True)
        for key, entry in state.items():
            for number, (name, tensor) in enumerate(dense_tensors({key: entry}).items()):
                _check_tensor(name, tensor)
                # Equal Python numbers may be one object, and are not tied by that.
                identity = id(entry if isinstance(entry, Tensor) else key), number
                names = (*tied[identity].names, name) if identity in tied else (name,)
                role = _role(entry, tensor, id(entry) in parameters)
                tied[identity] = TensorSpec(names, tuple(tensor.shape), tensor.dtype, role)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and (id(parameter), 0) not in tied:
                raise InputError(f"The model's state_dict() lacks the trainable parameter {name!r}. Add it.")
        layout = cls(tuple(tied.values()))
        if not layout.size("parameters"):
            raise InputError("The model has no trainable parameters. Leave at least one unfrozen.")
        return layout

    @classmethod
    def parse(cls, description: Sequence[str]) -> Self:
        """The inverse of `describe`."""
        specs = []
        for line in description:
            if not (match := _DESCRIPTION.fullmatch(line)):
                raise MalformedError(f"{line!r:.100} does not describe a tensor")
            names, dtype, sizes, role, origin = match.groups("built")
            shape = tuple(int(size) for size in sizes.split(", ") if size)
            kind = cast(Role, role), cast(Origin, origin)
            specs.append(TensorSpec(tuple(names.split("=")), shape, DTYPES[dtype], *kind))
        return cls(tuple(specs))

    def having(self, role: Role) -> list[TensorSpec]:
        return [spec for spec in self.specs if spec.role == role]

    @cached_property
    def deferred(self) -> list[TensorSpec]:
        """The tensors that have no value until a client has trained. Until then, they stay as built."""
        return [spec for spec in self.specs if spec.origin != "built"]

    def size(self, role: Role) -> int:
        flags = len(self.deferred) if role == "int_buffers" else 0
        return sum(spec.size for spec in self.having(role)) + flags

    @cached_property
    def dtype(self) -> torch.dtype:
        """The precision in which models and updates travel. Half precision would lose small steps."""
        wide = any(
            spec.dtype == torch.float64 and spec.role != "frozen" and spec.saved for spec in self.specs
        )
        return torch.float64 if wide else torch.float32

    def describe(self) -> list[str]:
        """A line per tensor. Two models can be trained together if their descriptions are equal."""
        return [str(spec) for spec in self.specs]

    def pack(self, state: Mapping[str, Any]) -> ModelState:
        """Copy a `state_dict` into flat vectors on the CPU, in travelling precision."""
        tensors = dense_tensors(state)
        parameters = self._flatten(tensors, "parameters", self.dtype)
        return ModelState(parameters, *self.pack_buffers(tensors))

    def pack_buffers(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The float and the integer vector of `pack`."""
        integers = self._flatten(tensors, "int_buffers", torch.int64)
        for place, spec in enumerate(self.deferred, -len(self.deferred)):
            integers[place] = _has_value(spec, tensors)
        return self._flatten(tensors, "float_buffers", self.dtype), integers

    def frozen(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tensors that training never changes, under the first name of each."""
        tensors, specs = dense_tensors(state), self.having("frozen")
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
        """A `state_dict` as `dense_tensors` gives it, in the model's own dtypes, copied only where cast."""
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


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside nested dicts, lists and tuples, by its dotted path from `name`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def dense_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A `state_dict` as safetensors can hold it.

    A sparse tensor becomes its indices and values. Extra state becomes the tensors, arrays and numbers
    inside it, and whatever else it holds is left out.
    """
    tensors: dict[str, Tensor] = {}
    for name, leaf in leaves(state):
        if isinstance(leaf, Tensor) and leaf.layout in SPARSE_PARTS:
            sparse = leaf.detach().coalesce() if leaf.is_sparse else leaf.detach()
            tensors |= {f"{name}.{part}": getattr(sparse, part)() for part in SPARSE_PARTS[leaf.layout]}
        elif isinstance(leaf, Tensor):
            tensors[name] = leaf
        elif (
            isinstance(leaf, int | float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind in "biuf"
        ):
            tensors[name] = torch.from_numpy(np.array(leaf))
    return tensors


def buffer_role(tensor: Tensor) -> Role:
    return "float_buffers" if tensor.is_floating_point() else "int_buffers"


def _role(entry: Any, tensor: Tensor, is_parameter: bool) -> Role:
    """`tensor` is the `state_dict` entry itself, or a part of it."""
    if is_parameter and entry.requires_grad and tensor.is_floating_point():
        return "parameters"
    sparse = isinstance(entry, Tensor) and entry.layout in SPARSE_PARTS
    return "frozen" if is_parameter or sparse else buffer_role(tensor)


def _has_value(spec: TensorSpec, tensors: Mapping[str, Tensor]) -> bool:
    return spec.names[0] in tensors and tensors[spec.names[0]].shape == spec.shape


def _check_tensor(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InputError(
            f"The model's {name!r} is lazy, and no batch has given it a shape. Call the model once on a "
            "batch of zeros in the task's `model`, or give the task `test_data`."
        )
    if tensor.dtype not in DTYPES.values():
        raise InputError(
            f"The model's {name!r} is {tensor.dtype}, which Fedtide cannot average or send. "
            f"Keep it as one of: {', '.join(DTYPES)}."
        )
