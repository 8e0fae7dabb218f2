"""The model that a run starts from."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fedtide_client.task import Task
from fedtide_client.training.model import build_model
from fedtide_proto.errors import InputError, listing
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.storage.file_names import MODEL


def initial_model(
    task: Task, seed: int, start_from: str | None
) -> tuple[Layout, ModelState, dict[str, Tensor]]:
    """Its layout, what training changes, and its frozen parameters."""
    model = build_model(task, seed)
    layout, state = Layout.of(model), model.state_dict()
    if start_from:
        state = _saved(Path(start_from), layout)
    return layout, layout.pack(state), layout.frozen(state)


def _saved(path: Path, layout: Layout) -> dict[str, Tensor]:
    path = path / MODEL if path.is_dir() else path
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"start_from: cannot read {path} ({error}). Name a run or a .safetensors file."
        ) from None
    state = {}
    for spec in layout.slots:
        # Other tools save a tied tensor under one of its names only.
        found = [saved.pop(name) for name in spec.names if name in saved]
        if not found or found[0].shape != spec.shape:
            there = f"has shape {list(found[0].shape)}" if found else "is missing"
            raise InputError(
                f"start_from: the model has {spec}, which in {path} {there}. Use the same model."
            )
        state[spec.names[0]] = found[0]
    if saved:
        raise InputError(
            f"start_from: {path} has {listing(list(saved))}, which the model lacks. Use the same model."
        )
    return state
