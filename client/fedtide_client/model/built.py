"""Builds the task's model and loss on a device, and calls them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtide_client.model import arguments, module_state
from fedtide_client.model.devices import device_for
from fedtide_client.model.inspection.trial import Findings, Subject, materialize, try_model
from fedtide_client.model.modes import kept_in_eval_mode
from fedtide_client.model.seeding import CPU, seeded
from fedtide_client.task import Task
from fedtide_client.training.batches import CHUNK_SIZE, BatchSampler, Examples, move
from fedtide_client.training.datasets import Batch, UnequalShapesError
from fedtide_client.training.watching import Watcher, uncompiled
from fedtide_proto.errors import InputError, listing
from fedtide_proto.model_layout import Layout, TensorSpec
from fedtide_proto.randomness import derive_seed

log = logging.getLogger(__name__)

_LOSS = "(loss)"
"""Starts the name of a value that the loss keeps."""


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
    _check_modes(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_lazy(tensor) and tensor.is_sparse:
            tensor.data = tensor.detach().coalesce()  # Only then can its values be written to.
        elif not is_lazy(tensor) and tensor.layout == torch.strided and 0 in tensor.stride():
            tensor.data = tensor.detach().contiguous()  # An expanded tensor cannot be written to.
    return model.cpu()


def restore_model(
    task: Task,
    seed: int,
    tensors: Mapping[str, Tensor],
    attributes: Mapping[TensorSpec, Tensor] | None = None,
) -> nn.Module:
    """Build the task's model with the tensors of a run's model file. What the file lacks stays as built."""
    built = BuiltModel(task, seed, CPU)
    known = module_state.read_tensors(built.module)
    if task.test_data and any(name not in known or is_lazy(known[name]) for name in tensors):
        built.try_out(Examples.for_evaluation(task, seed, None), fully=False)
    module_state.write_tensors(built.module, tensors)
    if unknown := sorted(tensors.keys() - module_state.read_tensors(built.module).keys()):
        raise InputError(f"The task's model lacks {listing(unknown)}. Use the model that the run trained.")
    for spec, value in (attributes or {}).items():
        built.set_attribute(spec, value)
    return built.module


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
        self._task, self._seed = task, seed
        self.module = build_model(task, seed)
        self.device = device_for(self.module, device)
        self.module.to(self.device)
        # A loss may hold class weights or statistics of its own.
        self._loss = deepcopy(task.loss).to(self.device) if isinstance(task.loss, nn.Module) else task.loss
        self.has_own_loss = task.loss is None
        self._takes_scores = arguments.is_torch_loss(task.loss)
        self._arguments = arguments.Arguments(self.module, own_loss=self.has_own_loss)
        self._in_eval_mode = kept_in_eval_mode(self.module)
        self._choose_dtypes()

    def try_out(self, examples: Examples | None, batch_size: int = 32, *, fully: bool = True) -> Findings:
        """Run the model on a few examples to find its layout, or unless `fully` only to shape lazy layers."""
        failure: Exception | None = None
        # The second attempt is for a model that takes only one size of batch, or examples of many shapes.
        for sizes in ((2, 4), (min(batch_size, CHUNK_SIZE),) * 2):
            if examples is None or not (examples.count and examples.readable):
                break
            sizes = (1, 1) if isinstance(failure, UnequalShapesError) else sizes
            subject = Subject(
                self.module, self._parts, partial(self._trial_step, self._reader(examples, sizes))
            )
            try:
                with seeded(derive_seed(self._seed, "trial"), self.device), torch.enable_grad(), uncompiled():
                    materialize(subject)
                    self._choose_dtypes()
                    return try_model(subject) if fully else Findings(Layout.of(self.module))
            except Exception as error:
                # Test data may not suit train mode. If the model is at fault, training reports it.
                log.debug("The model could not be tried on %s", examples.call, exc_info=True)
                failure = error
        if failure and any(map(is_lazy, (*self.module.parameters(), *self.module.buffers()))):
            raise failure
        return Findings(Layout.of(self.module))

    def shape_lazy_layers(self, layout: Layout) -> None:
        """Without any examples, give torch's lazy layers the shapes that `layout` has for them."""
        shapes = {name: spec.shape for spec in layout.specs for name in spec.names}
        with seeded(derive_seed(self._seed, "trial", 0), self.device):
            for prefix, part in self._parts().items():
                own = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
                lazy: dict[str, Any] = {prefix + name: tensor for name, tensor in own if is_lazy(tensor)}
                kind = getattr(part, "cls_to_become", None)
                if lazy and lazy.keys() <= shapes.keys() and kind and hasattr(kind, "reset_parameters"):
                    for name, tensor in lazy.items():
                        tensor.materialize(shapes[name])
                    kind.reset_parameters(part)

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
        return self.module(*positional, **named)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if self._loss is None:
            return arguments.own_loss(outputs)
        loss = self._loss(arguments.scores(outputs) if self._takes_scores else outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"The task's loss returned {found}. Return the batch's mean as a one-value tensor."
            )
        return loss

    def objective(self, inputs: Any, targets: Any, watcher: Watcher | None = None) -> Tensor:
        return self.outputs_and_loss(inputs, targets, watcher)[1]

    def outputs_and_loss(self, inputs: Any, targets: Any, watcher: Watcher | None) -> tuple[Any, Tensor]:
        """`watcher` sees the loss being computed, which for a model's own loss means all of `forward`."""
        with watcher if watcher and self.has_own_loss else nullcontext():
            outputs = self.forward(inputs, targets)
        with watcher or nullcontext():
            return outputs, self.loss(outputs, targets)

    def _owner(self, spec: TensorSpec) -> tuple[nn.Module, str]:
        path, dot, attribute = spec.names[0].rpartition(".")
        return self._parts()[path + dot], attribute

    def set_attribute(self, spec: TensorSpec, value: Tensor) -> None:
        value = value.to(spec.dtype, copy=True)
        setattr(*self._owner(spec), value.item() if spec.origin == "number" else value.to(self.device))

    def _choose_dtypes(self) -> None:
        dtypes = {tensor.dtype for tensor in self.module.parameters() if tensor.is_floating_point()}
        self.target_dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.tolerance = max([1e-5, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
        """The relative difference that rounding can make to a loss."""
        self.input_dtype = dtypes.pop() if len(dtypes) == 1 else None
        """What float inputs are cast to. A model of mixed precision gets them as they are."""

    def _parts(self) -> dict[str, nn.Module]:
        parts = dict(self.module.named_modules())
        if isinstance(self._loss, nn.Module):
            parts |= dict(self._loss.named_modules(prefix=_LOSS))
        return {f"{path}." if path else "": part for path, part in parts.items()}

    def _reader(self, examples: Examples, sizes: tuple[int, int]) -> Any:
        sampler = BatchSampler(examples, self._task.augment, self._seed, 0, "")
        rows = np.split(np.arange(sum(sizes)) % examples.count, [sizes[0]])
        return cache(lambda number: self.to_device(sampler.read(rows[number], f"trial {number}.")))

    def _trial_step(self, read: Any, step: int, training: bool) -> Any:
        inputs, targets = module_state.copied(read(int(step >= 2)))
        self.set_mode(training=training)
        with seeded(derive_seed(self._seed, "trial", step), self.device):
            outputs = self.forward(inputs, targets)
            return (outputs, self.loss(outputs, targets)) if isinstance(self._loss, nn.Module) else outputs
