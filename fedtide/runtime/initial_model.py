"""The model that a run starts from, or resumes with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from fedtide_client.data.batches import Examples
from fedtide_client.model.built import BuiltModel
from fedtide_client.model.inspection.layout import try_model
from fedtide_client.model.local_model import check_layout
from fedtide_client.model.module_state import read_tensors
from fedtide_client.model.quantised import varies_in_length
from fedtide_client.seeding import CPU
from fedtide_client.task import Task
from fedtide_proto.errors import InputError, MismatchError, listing
from fedtide_proto.messages.setup import digest
from fedtide_proto.model_layout import Layout, ModelState, TensorSpec
from fedtide_server.storage.file_names import MODEL, attributes_of
from fedtide_server.storage.run_directory import Checkpoint, Snapshot


def with_personal(task: Task, patterns: Sequence[str] | None) -> Task:
    """The task, with the patterns of `local.personal` beside its own."""
    return replace(task, personal=[*task.personal, *(patterns or ())])


def loading_once(task: Task) -> Task:
    """The same task, in which `initial_model` shares the data that it loads with training and evaluation."""
    return replace(
        task, client_data=cache(task.client_data), test_data=task.test_data and cache(task.test_data)
    )


def initial_model(
    task: Task,
    seed: int,
    start_from: str | None,
    *,
    clients: Sequence[str] = (),
    batch_size: int = 32,
    stored: Sequence[str] | None = None,
    base: str | None = None,
    check: Callable[[nn.Module], None] = lambda model: None,
) -> tuple[Layout, ModelState, dict[str, Tensor]]:
    """Its layout, what training changes, and its frozen tensors.

    The model is tried on the examples of the first of `clients` that has any, or else on the test data.
    `stored` describes the layout of a run that is being resumed. `base` is the `start_from` of a run
    that saves no frozen tensors. `check` may refuse the model before any copy of it is made.
    """
    built = BuiltModel(task, seed, CPU)
    check(built.module)
    examples = _some_examples(task, seed, clients)
    if stored is not None and examples is None:
        built.shape_lazy_layers(Layout.parse(stored))
    layout, refusal, _ = try_model(built, examples, batch_size)
    if refusal and stored is None:
        raise refusal
    if stored is not None and _covers(Layout.parse(stored), layout):
        layout = Layout.parse(stored)
    else:
        layout = _keeping(layout, task.personal)
    state = read_tensors(built.module)
    for spec in layout.deferred:
        state.pop(spec.names[0], None)
    if base and Path(base).exists():
        state |= _saved(Path(base), layout, state)
    if start_from:
        state |= _saved(Path(start_from), layout, state)
    return layout, layout.pack(state), layout.frozen(state)


def resumed(
    checkpoint: Checkpoint, layout: Layout, frozen: Mapping[str, Tensor], run: Path
) -> tuple[Snapshot, dict[str, Tensor]]:
    """A stored run's snapshot and frozen tensors, in a layout that may carry more than the run did."""
    stored, snapshot = Layout.parse(checkpoint.layout), checkpoint.snapshot
    if not _covers(layout, stored):
        raise InputError(f"The task's model has changed since {run} began. Undo that.")

    def in_layout(weights: ModelState) -> ModelState:
        values = {spec.names[0]: value for spec, value in stored.values(weights).items()}
        floats, integers = layout.pack_buffers({**frozen, **values})
        return ModelState(weights.parameters, floats.double(), integers)

    if stored != layout:
        state = snapshot.state
        state = replace(state, model=in_layout(state.model), average=in_layout(state.average))
        snapshot = replace(snapshot, state=state)
    return snapshot, {spec.names[0]: frozen[spec.names[0]] for spec in layout.having("frozen")}


def _keeping(layout: Layout, patterns: Sequence[str]) -> Layout:
    trained = [spec.names[0] for spec in layout.specs if spec.role != "frozen"]
    for pattern in (pattern for pattern in patterns if not layout.keeping([pattern]).personal):
        raise InputError(
            f"local.personal: {pattern!r} matches no tensor that training changes. The model's are "
            f"{listing(trained[::-1], 12)}, from the last."
        )
    kept = layout.keeping(patterns)
    for spec in (spec for spec in kept.deferred if spec.personal):
        raise InputError(
            f"local.personal: {spec.names[0]!r} is not in the state_dict of the model as it is built, so a "
            "site cannot keep it. Register it as a buffer of its final shape, or leave it out."
        )
    if patterns and not kept.having("parameters"):
        raise InputError(
            "local.personal leaves no parameter to share. To compare with that, set evaluation.alone."
        )
    return kept


def _covers(layout: Layout, other: Layout) -> bool:
    try:
        check_layout(other.whole, layout.whole)
    except MismatchError:
        return False
    return True


def _some_examples(task: Task, seed: int, clients: Sequence[str]) -> Examples | None:
    for client in clients:
        if (examples := Examples.of_client(task, seed, client)).count:
            return examples
    return Examples.for_evaluation(task, seed, None) if task.test_data else None


def saved_attributes(model_file: Path) -> dict[TensorSpec, Tensor]:
    path = model_file.with_name(attributes_of(model_file.name))
    described = load_file(path) if path.exists() else {}
    return dict(zip(Layout.parse(list(described)).specs, described.values(), strict=True))


def _saved(path: Path, layout: Layout, built: Mapping[str, Tensor]) -> dict[str, Tensor]:
    path = path / MODEL if path.is_dir() else path
    try:
        saved = load_file(path)
        saved |= {
            spec.names[0]: value for spec, value in saved_attributes(path).items() if spec in layout.specs
        }
        with safe_open(path, "pt") as file:
            base = (file.metadata() or {}).get("frozen")
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"start_from: cannot read {path} ({error}). Name a run or a .safetensors file."
        ) from None
    state = {}
    for spec in layout.specs:
        # Other tools save a tied tensor under one of its names only.
        found = [saved.pop(name) for name in spec.names if name in saved]
        if not found and (spec.role == "frozen" or spec.origin != "built"):
            continue
        if not found or (found[0].shape != spec.shape and not varies_in_length(spec.names[0])):
            there = f"has shape {list(found[0].shape)}" if found else "is missing"
            raise InputError(
                f"start_from: the model has {spec}, which in {path} {there}. Use the same model."
            )
        state[spec.names[0]] = found[0]
    if saved:
        raise InputError(
            f"start_from: {path} has {listing(list(saved))}, which the model lacks. Use the same model."
        )
    # Version 0.2.0 saved a 4-bit layer's scales as buffers, outside the digest.
    left_out = {
        name: tensor for name, tensor in layout.frozen({**built, **state}).items() if name not in state
    }
    if base is not None and base != digest(left_out):
        raise InputError(
            f"{path} was saved without its frozen tensors, and those of the task's model are not the ones "
            "that it was trained with. Use the same pretrained weights and the same seed."
        )
    return state
