"""Builds the task's model on a device, and loads the server's state into it."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fedtide_client.task import Task
from fedtide_client.training.batches import Batch, move
from fedtide_client.training.seeding import CPU, seeded
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, ModelState, Role
from fedtide_proto.randomness import derive_seed

ROLES: tuple[Role, ...] = ("parameters", "float_buffers", "int_buffers")


def build_model(task: Task, seed: int) -> nn.Module:
    """Build the task's initial model, on the CPU. It is the same in every process."""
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
    """One thread's copy of the task's model and loss. Nothing in it passes from one client to the next."""

    def __init__(
        self, task: Task, seed: int, device: torch.device, frozen: Mapping[str, Tensor] | None
    ) -> None:
        self.device, self._loss = device, task.loss
        self.module = build_model(task, seed)
        self.layout = Layout.of(self.module)
        self.module.to(device)
        if device != CPU and isinstance(task.loss, nn.Module):
            self._loss = deepcopy(task.loss).to(device)  # It may hold class weights.
        state_dict = self.module.state_dict(keep_vars=True)
        for name, tensor in (frozen or {}).items():
            state_dict[name].copy_(tensor)
        self.tensors = [state_dict[spec.names[0]] for role in ROLES for spec in self.layout.having(role)]
        """All that training may change: the parameters, then the float buffers, then the integer buffers."""
        self.parameters = self.tensors[: len(self.layout.having("parameters"))]

        dtypes = {tensor.dtype for tensor in self.module.parameters() if tensor.is_floating_point()}
        self.input_dtype = dtypes.pop() if len(dtypes) == 1 else None
        """What float inputs are cast to. A model of mixed precision gets them as they are."""

        # `load` also restores whatever `state_dict` leaves out.
        self._attributes = [(module, _copy_containers(vars(module))) for module in self.module.modules()]
        in_state_dict = {id(tensor) for tensor in state_dict.values()}
        self._other_tensors = [
            (value, value.clone())
            for module in self.module.modules()
            for value in (*vars(module).values(), *module.buffers(recurse=False))
            if isinstance(value, Tensor) and id(value) not in in_state_dict and not value.requires_grad
        ]

    @torch.no_grad()
    def load(self, state: ModelState, *, training: bool) -> None:
        """Set the model to `state`, and everything else in it to how it was built."""
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(_copy_containers(attributes))
        for tensor, initial in self._other_tensors:
            if not torch.equal(tensor, initial):  # An expanded constant cannot be written to.
                tensor.copy_(initial)
        parts = [part for role in ROLES for _, part in self.layout.views(getattr(state, role), role)]
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor.copy_(part)
            tensor.grad = None
        self.module.train(training)

    def buffers(self, role: Role, dtype: torch.dtype) -> Tensor:
        """Copy the float or the integer buffers into one vector on the CPU."""
        vector = torch.empty(self.layout.size(role), dtype=dtype)
        for spec, part in self.layout.views(vector, role):
            # By name, since a module may have replaced its buffer instead of writing to it.
            part.copy_(self.module.get_buffer(spec.names[0]).detach())
        return vector

    def to_device(self, batch: Batch) -> Batch:
        """Move a batch to the model's device and cast it to the model's precision."""
        return move(batch[0], self.device, self.input_dtype), move(batch[1], self.device, self.layout.dtype)

    def forward(self, inputs: Any) -> Any:
        return self.module(**inputs) if isinstance(inputs, Mapping) else self.module(inputs)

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
