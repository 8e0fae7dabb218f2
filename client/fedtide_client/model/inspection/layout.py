"""Finds a model's layout: which tensors it has, and which of them training changes."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtide_client.data.batches import CHUNK_SIZE, BatchSampler, Examples
from fedtide_client.data.datasets import UnequalShapesError
from fedtide_client.errors import Attempt, describe
from fedtide_client.model import quantised
from fedtide_client.model.built import BuiltModel
from fedtide_client.model.inspection.finding import Finding
from fedtide_client.model.inspection.trial import Run, Trial
from fedtide_client.model.inspection.watchers import uncompiled
from fedtide_client.model.module_state import SPARSE_PARTS, buffer_role, dense_tensors
from fedtide_client.model.restoring import RestorePoint, copied
from fedtide_client.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import DTYPES, Layout, Role, TensorSpec
from fedtide_proto.randomness import derive_seed


def layout_of(model: nn.Module) -> Layout:
    """The layout of a model as it stands. What its `forward` will change is not known here."""
    parameters = {id(parameter) for parameter in model.parameters()}
    tied: dict[tuple[int, int], TensorSpec] = {}
    for key, entry in (state := model.state_dict(keep_vars=True)).items():
        for number, (name, tensor) in enumerate(dense_tensors({key: entry}).items()):
            _check_tensor(name, tensor)
            # Equal Python numbers may be one object, and are not tied by that.
            is_scale = quantised.is_scale(key) and id(entry) not in parameters
            identity = id(entry if isinstance(entry, Tensor) and not is_scale else key), number
            names = (*tied[identity].names, name) if identity in tied else (name,)
            role = "frozen" if is_scale else _role(entry, tensor, id(entry) in parameters)
            tied[identity] = TensorSpec(names, tuple(tensor.shape), tensor.dtype, role)
    saved = set(map(id, state.values()))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in saved:
            raise InputError(f"The model's state_dict() lacks the trainable parameter {name!r}. Add it.")
    layout = Layout(tuple(tied.values()))
    if not layout.size("parameters"):
        raise InputError("The model has no trainable parameters. Leave at least one unfrozen.")
    return layout


def try_model(
    model: BuiltModel, examples: Examples | None, batch_size: int = 32, *, fully: bool = True
) -> Finding[Layout]:
    """Run the model on a few examples to find its layout, or unless `fully` only to shape lazy layers."""
    if examples is None or not (examples.count and examples.readable):
        return Finding(layout_of(model.module), untried="There are no examples to try the model on.")
    # Test data may not suit train mode, and a few bad rows must not stop DP-SGD.
    with Attempt(any_error=True, made_up_on=model.device) as first:
        return _try_batches(model, examples, (2, 4), fully)
    # The model may take only one size of batch, and the examples may have many shapes.
    size = 1 if isinstance(first.error, UnequalShapesError) else min(batch_size, CHUNK_SIZE)
    with Attempt(any_error=True, made_up_on=model.device) as second:
        return _try_batches(model, examples, (size, size), fully)
    assert second.error
    if any(map(is_lazy, (*model.module.parameters(), *model.module.buffers()))):
        raise second.error
    return Finding(
        layout_of(model.module),
        untried=f"The model could not be tried on {examples.call} ({describe(second.error)}). If its forward "
        "keeps state outside its buffers, that state will not last from one round to the next.",
    )


@torch.enable_grad()
def _try_batches(
    model: BuiltModel, examples: Examples, sizes: tuple[int, int], fully: bool
) -> Finding[Layout]:
    sampler = BatchSampler(examples, model.task.augment, model.seed, 0, "")
    rows = np.split(np.arange(sum(sizes)) % examples.count, [sizes[0]])
    read = cache(lambda number: model.to_device(sampler.read(rows[number], f"trial {number}.")))

    def run(step: int, training: bool) -> Any:
        inputs, targets = copied(read(int(step >= 2)))
        model.set_mode(training=training)
        with seeded(derive_seed(model.seed, "trial", step), model.device):
            outputs = model.forward(inputs, targets)
            return (
                (outputs, model.loss(outputs, targets)) if isinstance(model.task.loss, nn.Module) else outputs
            )

    with seeded(derive_seed(model.seed, "trial"), model.device), uncompiled():
        if any(map(is_lazy, model.module.buffers())):
            with Attempt():  # In eval mode, the new buffers keep their first values.
                _materialize(model, run, training=False)
        _materialize(model, run, training=True)
        model.choose_dtypes()
        if not fully:
            return Finding(layout_of(model.module))
        trial = Trial(model, run, layout_of(model.module))
        try:
            return trial.finding()
        finally:
            trial.built.restore()


def _materialize(model: BuiltModel, run: Run, *, training: bool) -> None:
    """Let lazy layers create their tensors, and undo everything else that one step does."""

    def created(part: nn.Module) -> list[object]:
        own = (*part.parameters(recurse=False), *part.buffers(recurse=False))
        return [*part.children(), len([*part.parameters(recurse=False)]), sum(map(is_lazy, own))]

    before = {part: created(part) for part in model.parts().values()}
    snapshot, modes = RestorePoint(before), {part: part.training for part in before}
    try:
        run(0, training)
    finally:
        grown = {part for part in model.parts().values() if created(part) != before.get(part)}
        snapshot.restore(keep=grown)
        for part in grown:
            part.training = modes.get(part, True)
            reset = getattr(part, "reset_running_stats", None)
            if hasattr(part, "running_mean") and callable(reset):
                reset()


def _role(entry: Any, tensor: Tensor, is_parameter: bool) -> Role:
    """`tensor` is the `state_dict` entry itself, or a part of it."""
    if is_parameter and entry.requires_grad and tensor.is_floating_point():
        return "parameters"
    sparse = isinstance(entry, Tensor) and entry.layout in SPARSE_PARTS
    return "frozen" if is_parameter or sparse else buffer_role(tensor)


def _check_tensor(name: str, tensor: Tensor) -> None:
    if is_lazy(tensor):
        raise InputError(
            f"The model's {name!r} is lazy, and no batch has given it a shape. Call the model once on a "
            "batch of zeros in the task's `model`, or give the task `test_data`."
        )
    if tensor.dtype not in DTYPES.values():
        raise InputError(
            f"The model's {name!r} is {tensor.dtype}, which Fedtide cannot average or send. "
            f"Keep it as one of: {', '.join(DTYPES)}."
        )
