"""Builds the task's model and loss on a device, and calls them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtide_client.data.batches import move
from fedtide_client.data.datasets import Batch
from fedtide_client.model import arguments, quantised
from fedtide_client.model.cpu_tensors import on_device
from fedtide_client.model.devices import place
from fedtide_client.model.modes import kept_in_eval_mode
from fedtide_client.seeding import CPU, seeded
from fedtide_client.task import Task
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, TensorSpec
from fedtide_proto.randomness import derive_seed

Watching = AbstractContextManager[Any] | None
"""A context in which to compute a loss."""

_LOSS = "(loss)"
"""Starts the name of a value that the loss keeps."""


def build_model(task: Task, seed: int) -> nn.Module:
    """Build the task's initial model. It is the same in every process."""
    if isinstance(task.model, nn.Module):
        raise InputError(
            "The task's `model` is a model. Give a function that builds one: model=lambda: Net()."
        )
    # Under a `device_map`, new layers get their first values on a GPU.
    with seeded(derive_seed(seed, "model"), torch.device("cuda") if torch.cuda.is_initialized() else CPU):
        model = task.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"The task's `model` returned {type(model).__name__}. Return a torch.nn.Module.")
    _check_modes(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_lazy(tensor) and tensor.is_sparse:
            tensor.data = tensor.detach().coalesce()  # Only then can its values be written to.
        elif not is_lazy(tensor) and tensor.layout == torch.strided and 0 in tensor.stride():
            tensor.data = tensor.detach().contiguous()  # An expanded tensor cannot be written to.
    # A new bitsandbytes layer is quantised when it is first moved, and each device would round otherwise.
    return model.cpu() if all(parameter.is_cpu for parameter in model.parameters()) else model


def _check_modes(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, torch.fx.GraphModule) and "train" in vars(part):
            try:
                part.train(part.training)
            except NotImplementedError:
                raise InputError(
                    "The task's model comes from torch.export, and so cannot switch between train and eval "
                    "mode. Return the module as it was before the export, and export the trained one."
                ) from None


class BuiltModel:
    """The task's model and loss, and how to call them."""

    def __init__(self, task: Task, seed: int, device: torch.device) -> None:
        self.task, self.seed = task, seed
        self.module = build_model(task, seed)
        self.device = place(self.module, device)
        quantised.prepare(self.module)
        # A loss may hold class weights or statistics of its own.
        self._loss = deepcopy(task.loss).to(self.device) if isinstance(task.loss, nn.Module) else task.loss
        self._call_model = on_device(self.module, self.device)
        self._call_loss = None if self._loss is None else on_device(self._loss, self.device)
        self.has_own_loss = task.loss is None
        self._takes_scores = arguments.is_torch_loss(task.loss)
        self._arguments = arguments.Arguments(self.module, own_loss=self.has_own_loss)
        self._in_eval_mode = kept_in_eval_mode(self.module)
        self.choose_dtypes()

    def shape_lazy_layers(self, layout: Layout) -> None:
        """Without any examples, give torch's lazy layers the shapes that `layout` has for them."""
        shapes = {name: spec.shape for spec in layout.specs for name in spec.names}
        with seeded(derive_seed(self.seed, "trial", 0), self.device):
            for prefix, part in self.parts().items():
                own = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
                lazy: dict[str, Any] = {prefix + name: tensor for name, tensor in own if is_lazy(tensor)}
                kind = getattr(part, "cls_to_become", None)
                if lazy and lazy.keys() <= shapes.keys() and kind and hasattr(kind, "reset_parameters"):
                    for name, tensor in lazy.items():
                        tensor.materialize(shapes[name])
                    kind.reset_parameters(part)

    @property
    def is_convolutional(self) -> bool:
        return any(isinstance(module, nn.Conv2d) for module in self.module.modules())

    def set_mode(self, *, training: bool) -> None:
        self.module.train(training)
        for module in self._in_eval_mode:
            module.training = False

    @contextmanager
    def computing_losses(self) -> Iterator[None]:
        """For a model in eval mode that returns its loss only in train mode, as detectors do.

        The modules that hold others switch over. Single layers, such as BatchNorm and dropout, do not.
        """
        holders = [part for part in self.module.modules() if part is self.module or [*part.children()]]
        holders = [part for part in holders if not hasattr(part, "running_mean")]
        for part in holders:
            part.training = True
        try:
            yield
        finally:
            for part in holders:
                part.training = False

    def to_device(self, batch: Batch) -> Batch:
        """Move a batch to the model's device and cast it to the model's precision."""
        return move(batch[0], self.device, self.input_dtype), move(batch[1], self.device, self.target_dtype)

    def forward(self, inputs: Any, targets: Any = None) -> Any:
        positional, named = self._arguments.bind(inputs, targets)
        return self._call_model(*positional, **named)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if self._call_loss is None:
            return arguments.own_loss(outputs)
        loss = self._call_loss(arguments.scores(outputs) if self._takes_scores else outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"The task's loss returned {found}. Return the batch's mean as a one-value tensor."
            )
        return loss

    def for_metrics(self, outputs: Any) -> Any:
        return outputs

    def objective(self, inputs: Any, targets: Any, watcher: Watching = None) -> Tensor:
        return self.outputs_and_loss(inputs, targets, watcher)[1]

    def outputs_and_loss(self, inputs: Any, targets: Any, watcher: Watching) -> tuple[Any, Tensor]:
        """`watcher` sees the loss being computed, which for a model's own loss means all of `forward`."""
        with watcher if watcher and self.has_own_loss else nullcontext():
            outputs = self.forward(inputs, targets)
        with watcher or nullcontext():
            return outputs, self.loss(outputs, targets)

    def owner(self, spec: TensorSpec) -> tuple[nn.Module, str]:
        path, dot, attribute = spec.names[0].rpartition(".")
        return self.parts()[path + dot], attribute

    def set_attribute(self, spec: TensorSpec, value: Tensor) -> None:
        value = value.to(spec.dtype, copy=True)
        setattr(*self.owner(spec), value.item() if spec.origin == "number" else value.to(self.device))

    def choose_dtypes(self) -> None:
        """Call it again once lazy layers have made their parameters."""
        dtypes = {tensor.dtype for tensor in self.module.parameters() if tensor.is_floating_point()}
        self.target_dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.tolerance = max([1e-5, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
        """The relative difference that rounding can make to a loss."""
        self.input_dtype = dtypes.pop() if len(dtypes) == 1 else None
        """What float inputs are cast to. A model of mixed precision gets them as they are."""

    def parts(self) -> dict[str, nn.Module]:
        """Every module of the model and of the loss, by the prefix of its attributes' names."""
        parts = dict(self.module.named_modules())
        if isinstance(self._loss, nn.Module):
            parts |= dict(self._loss.named_modules(prefix=_LOSS))
        return {f"{path}." if path else "": part for path, part in parts.items()}
