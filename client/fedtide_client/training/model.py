"""A copy of the user's model that can be set to any weights and remembers nothing of its last use."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fedtide_client.task import Task
from fedtide_client.training.seeding import CPU, seeded
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, ModelState, Role
from fedtide_proto.randomness import derive_seed

TRAVELLING: tuple[Role, ...] = ("parameters", "float_buffers", "int_buffers")


def build_model(task: Task, seed: int) -> nn.Module:
    """The task's initial model, on the CPU. It is the same in every process."""
    if isinstance(task.model, nn.Module):
        raise InputError(
            "The task's `model` is a model. Give a function that builds one: model=lambda: Net()."
        )
    with seeded(derive_seed(seed, "model")):
        model = task.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"The task's `model` returned {type(model).__name__}. Return a torch.nn.Module.")
    return model.cpu()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.lower().partition(":")
    if kind == "cpu" and not colon:
        return CPU
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise InputError(
            f"Unknown device {name!r}. Use 'auto', 'cpu', 'cuda' or a numbered GPU such as 'cuda:1'."
        )
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"Device {name!r} is missing: torch sees {count} CUDA devices here. Use 'auto' or 'cpu'."
        )
    torch.cuda.init()
    # Otherwise cuDNN picks kernels that sum in a varying order, and a resumed run would differ.
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda", int(index) if colon else torch.cuda.current_device())


class LocalModel:
    """One thread's model."""

    def __init__(
        self, task: Task, seed: int, device: torch.device, frozen: Mapping[str, Tensor] | None
    ) -> None:
        self.device, self._loss = device, task.loss
        self.model = build_model(task, seed)
        self.layout = Layout.of(self.model)
        self.model.to(device)
        if device != CPU and isinstance(task.loss, nn.Module):
            self._loss = deepcopy(task.loss).to(device)  # It may hold class weights.
        state = self.model.state_dict(keep_vars=True)
        self.parameters: list[Tensor] = [state[slot.names[0]] for slot in self.layout.having("parameters")]
        for name, tensor in (frozen or {}).items():
            state[name].copy_(tensor)

        dtypes = {tensor.dtype for tensor in self.model.parameters() if tensor.is_floating_point()}
        self.input_dtype = dtypes.pop() if len(dtypes) == 1 else None
        """What float inputs are cast to. A model of mixed precision gets them as they are."""

        # Whatever `state_dict` leaves out would otherwise pass from one client to the next.
        self._attributes = [(module, _copy_containers(vars(module))) for module in self.model.modules()]
        travelling = {id(tensor) for tensor in state.values()}
        self._local_tensors = [
            (value, value.clone())
            for module in self.model.modules()
            for value in (*vars(module).values(), *module.buffers(recurse=False))
            if isinstance(value, Tensor) and id(value) not in travelling and not value.requires_grad
        ]
        buffers = self.layout.having("float_buffers") + self.layout.having("int_buffers")
        self.tensors: list[Tensor] = self.parameters + [state[slot.names[0]] for slot in buffers]
        """All that training may change: the parameters, then the float_buffers, then the int_buffers."""

    @torch.no_grad()
    def load(self, weights: ModelState, *, training: bool) -> None:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(_copy_containers(attributes))
        for tensor, initial in self._local_tensors:
            if not torch.equal(tensor, initial):  # An expanded constant cannot be written to.
                tensor.copy_(initial)
        for tensor, part in zip(self.tensors, self.parts(weights), strict=True):
            tensor.copy_(part)
            tensor.grad = None
        self.model.train(training)

    def parts(self, weights: ModelState) -> list[Tensor]:
        """Views of `weights` that match `tensors`."""
        return [part for role in TRAVELLING for _, part in self.layout.views(getattr(weights, role), role)]

    def buffers(self, role: Role, dtype: torch.dtype) -> Tensor:
        """The float_buffers or int_buffers as they now are, flat and on the CPU."""
        vector = torch.empty(self.layout.size(role), dtype=dtype)
        for slot, part in self.layout.views(vector, role):
            # By name, since a module may have replaced its buffer instead of writing to it.
            part.copy_(self.model.get_buffer(slot.names[0]).detach())
        return vector

    def place(self, batch: tuple[Any, Any]) -> tuple[Any, Any]:
        """An (input, target) batch on the model's device and in its precision."""
        return _move(batch[0], self.device, self.input_dtype), _move(batch[1], self.device, self.layout.dtype)

    def forward(self, inputs: Any) -> Any:
        return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        loss = self._loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"The task's loss returned {found}. Return the batch's mean as a one-value tensor."
            )
        return loss

    def objective(self, inputs: Any, targets: Any) -> Tensor:
        return self.loss(self.forward(inputs), targets)


def _copy_containers(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, list | dict | set) else value
        for name, value in attributes.items()
    }


def _move(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if isinstance(value, Mapping):
        return {key: _move(item, device, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_move(item, device, dtype) for item in value)
    # Packed sequences and graph batches know how to move themselves.
    return value.to(device) if hasattr(value, "to") else value
