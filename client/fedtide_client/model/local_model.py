"""Moves the server's state into a copy of the task's model, and out of it after training."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtide_client.data.batches import Examples
from fedtide_client.model import quantised
from fedtide_client.model.built import BuiltModel, build_model
from fedtide_client.model.devices import choose_device
from fedtide_client.model.inspection.finding import warn_once
from fedtide_client.model.inspection.layout import try_model
from fedtide_client.model.module_state import dense_tensors, read_tensors, unfrozen_error, write_tensors
from fedtide_client.model.restoring import RestorePoint, checksums
from fedtide_client.seeding import CPU
from fedtide_client.task import Task
from fedtide_proto.errors import InputError, MismatchError, listing
from fedtide_proto.model_layout import Layout, ModelState, Role, TensorSpec

ROLES: tuple[Role, ...] = ("parameters", "float_buffers", "int_buffers")


@dataclass
class ModelConfig:
    """What each copy of a run's model is built from."""

    task: Task
    seed: int
    device: str = "auto"
    frozen: Mapping[str, Tensor] | None = None
    layout: Layout | None = None
    """The server's. Without it, a trial on the first examples decides it."""
    batch_size: int = 32
    """That of training, for trying out a model that takes no other."""
    precision: str = "float32"
    """That of evaluation. Each request to train has its own."""

    def __post_init__(self) -> None:
        self.chosen_device = choose_device(self.device)


class LocalModel(BuiltModel):
    """One thread's copy of the model. Nothing in it passes from one client to the next."""

    def __init__(self, config: ModelConfig, examples: Examples | None = None, *, check: bool = False) -> None:
        """The `examples` shape lazy layers. With `check`, they are training data to test the layout on."""
        super().__init__(config.task, config.seed, config.chosen_device)
        if self.device != config.chosen_device:
            warn_once(f"The model computes on {self.device}, and not on {config.chosen_device}.")
        layout, tensors = config.layout, read_tensors(self.module)
        built = [spec.names[0] for spec in layout.specs if spec.origin == "built"] if layout else []
        fully = check or layout is None
        needed = fully or any(name not in tensors or is_lazy(tensors[name]) for name in built)
        own, _, untried = try_model(self, examples if needed else None, config.batch_size, fully=fully)
        if check and untried and not self.task.train:  # An own loop may call the model in any way.
            warn_once(untried)
        self.layout = layout or own
        check_layout(own, self.layout)
        self._frozen = config.frozen or {}
        write_tensors(self.module, self._frozen)
        self._checksums = self._frozen_checksums(read_tensors(self.module))
        self._frozen_unchecked = False
        self._untrained = {n: p for n, p in self.module.named_parameters() if not p.requires_grad}

        state = self.module.state_dict(keep_vars=True)
        owned = {id(t): t for t in (*self.module.parameters(), *self.module.buffers())}
        names = [spec.names[0] for role in ROLES for spec in self.layout.having(role)]
        self.is_plain = not self.layout.deferred and all(id(state.get(name)) in owned for name in names)
        """Whether each tensor is a dense parameter or buffer, which `tensors` then holds."""
        self.tensors: list[Tensor] = [state[name] for name in names] if self.is_plain else []
        """All that training may change: the parameters, then the float buffers, then the integer buffers."""
        self._by_role = [
            ([spec.size for spec in specs], [state[spec.names[0]] for spec in specs if self.is_plain])
            for specs in map(self.layout.having, ROLES)
        ]
        self.parameters: list[Tensor] = [
            state[name if name in state else name.removesuffix(".values")]
            for name in names[: len(self.layout.having("parameters"))]
        ]
        self.is_uniform = all(
            (p.layout, p.dtype, p.device) == (torch.strided, self.layout.dtype, self.device)
            for p in self.parameters
        )
        """Whether they are all dense, on `device`, and in the precision of updates."""
        self.looks_at_losses = self.device == CPU
        """Whether training looks for batches with no label. A GPU is made to wait only after one has come."""
        loaded = [state[s.names[0]] for s in self.layout.specs if s.origin == "built" and s.names[0] in state]
        self._built = RestorePoint(self.parts().values(), unsaved=loaded)

    @torch.no_grad()
    def load(self, state: ModelState, *, training: bool) -> None:
        """Set the model to `state`, and everything else in it to how it was built."""
        self.reset()
        if self._frozen_unchecked:
            found = self._frozen_checksums(read_tensors(self.module))
            if found != self._checksums:
                frozen = self._frozen or self.layout.frozen(read_tensors(build_model(self.task, self.seed)))
                write_tensors(self.module, frozen)
        state = self.on_device(state)
        if self.is_plain:
            for vector, (sizes, tensors) in zip(state, self._by_role, strict=True):
                if tensors:
                    parts = map(Tensor.view_as, vector.split_with_sizes(sizes), tensors)
                    torch._foreach_copy_(tensors, list(parts))
        else:
            values = self.layout.values(state)
            saved = {name: v.to(s.dtype) for s, v in values.items() if s.saved for name in s.names}
            write_tensors(self.module, saved)
            for spec in (spec for spec in values if not spec.saved):
                self.set_attribute(spec, values[spec])
        self._frozen_unchecked = bool(self._checksums)
        self.set_mode(training=training)

    def on_device(self, state: ModelState) -> ModelState:
        if self.device == CPU:
            return state
        return ModelState(*(vector.to(self.device) for vector in state.to(self.layout.dtype)))

    def reset(self) -> None:
        """Restore the modes and the attributes, which a task may share between its models."""
        self._built.restore()

    def weights(self) -> list[Tensor]:
        """The trainable values as dense tensors that can be written to."""
        return [p if p.layout == torch.strided else p.detach().values() for p in self.parameters]

    def check_still_frozen(self, names: Collection[str] | None = None) -> None:
        """Raise if a parameter that was built frozen now trains. `names` limits which are looked at."""
        unfrozen = {name for name, parameter in self._untrained.items() if parameter.requires_grad}
        if names is not None:
            unfrozen = unfrozen.intersection(names)
        if unfrozen:
            raise unfrozen_error(unfrozen)

    def read(self) -> dict[str, Tensor]:
        """The tensors of the layout after training. Raises if training changed what cannot be sent."""
        tensors = read_tensors(self.module)
        if self._checksums != (found := self._frozen_checksums(tensors)):
            changed = [name for name in found if found[name] != self._checksums[name]]
            self.check_still_frozen(changed)
            raise MismatchError(
                f"Training changed the frozen {listing(changed)}, which the trial before round 1 left as it "
                "was. Register it as a buffer, so that the change reaches the server."
            )
        self._frozen_unchecked = False
        specs = {name: spec for spec in self.layout.specs for name in spec.names}
        for name, tensor in tensors.items():
            if name not in specs or (tensor.shape != specs[name].shape and tensor.numel() > 1):
                raise MismatchError(
                    f"Training gave the model's {name!r} the shape {list(tensor.shape)}, which the trial "
                    "before round 1 did not. Give it its final shape when the model is built."
                )
        for spec in (spec for spec in self.layout.deferred if not spec.saved):
            value = getattr(*self.owner(spec), None)
            if isinstance(value, Tensor | int | float):
                tensors |= dense_tensors({spec.names[0]: value})
        return tensors

    def state(self) -> ModelState:
        return self.layout.pack(self.read())

    def _frozen_checksums(self, tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
        names = [spec.names[0] for spec in self.layout.having("frozen")]
        return dict(zip(names, checksums([tensors[name] for name in names]), strict=True))


def restore_model(
    task: Task,
    seed: int,
    tensors: Mapping[str, Tensor],
    attributes: Mapping[TensorSpec, Tensor] | None = None,
) -> nn.Module:
    """Build the task's model with the tensors of a run's model file. What the file lacks stays as built."""
    built = BuiltModel(task, seed, CPU)
    known = read_tensors(built.module)
    if task.test_data and any(name not in known or is_lazy(known[name]) for name in tensors):
        try_model(built, Examples.for_evaluation(task, seed, None), fully=False)
    write_tensors(built.module, tensors)
    if unknown := sorted(tensors.keys() - read_tensors(built.module).keys()):
        raise InputError(f"The task's model lacks {listing(unknown)}. Use the model that the run trained.")
    for spec, value in (attributes or {}).items():
        built.set_attribute(spec, value)
    return built.module


def check_layout(own: Layout, servers: Layout) -> None:
    """Raise unless the server's layout matches this one and has all that `forward` was seen to change."""
    theirs = {spec.names: spec for spec in servers.specs}
    for spec in own.specs:
        other = theirs.get(spec.names)
        unseen = spec.origin != "built" and (other is None or other.origin == "built")
        if unseen or (other and other.role == "frozen" and spec.role not in ("frozen", "parameters")):
            raise MismatchError(
                f"Its model changes {spec.names[0]!r} in forward, and the server has not seen that happen. "
                "Give the task `test_data` on which the server can try the model, or make that a "
                "persistent buffer of its final shape."
            )
    deferred = {spec.names for spec in servers.deferred}
    mine = [spec for spec in own.specs if spec.names not in deferred]
    built = [spec for spec in servers.specs if spec.origin == "built"]
    for spec, other in zip_longest(mine, built):
        if spec and other and quantised.varies_in_length(spec.names[0]):
            spec = replace(spec, shape=other.shape)
        carried = spec and other and spec.role == "frozen" and other.role != "parameters"
        if spec is None or other is None or (replace(spec, role=other.role) if carried else spec) != other:
            raise MismatchError(
                f"Its model differs from the server's: it has {spec or 'nothing more'} where the server has "
                f"{other or 'nothing more'}. Give both the same [task] and the same task code."
            )
