"""Finds out what a model's `forward` changes, by running it on a few examples and undoing the effects.

The server needs a fixed layout before round 1. A model does not declare which of its frozen parameters
it overwrites, which buffers it creates, or what it remembers in plain attributes.
"""

import math
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fedtide_client.data.nested import tensors_in
from fedtide_client.errors import Attempt
from fedtide_client.model.built import BuiltModel
from fedtide_client.model.inspection.finding import Finding
from fedtide_client.model.module_state import (
    buffer_role,
    dense_tensors,
    entries,
    frozen_parameters,
    read_tensors,
    unfrozen_error,
    write_tensors,
)
from fedtide_client.model.restoring import (
    ABSENT,
    RestorePoint,
    address,
    attributes,
    checksums,
    copied,
    same,
    set_attribute,
)
from fedtide_proto.errors import MismatchError, listing
from fedtide_proto.model_layout import DTYPES, Layout, Origin, TensorSpec

MOST_STEPS = 256
"""A model that counts its steps may do something only every so often, so it is run for longer."""
_MOST_WORK = 2**29
"""The longer run has at most this many steps times parameters."""

Values = dict[str, Any]
Run = Callable[[int, bool], Any]
"""Maps a step's number, and whether to train, to the outputs. The batch changes at step 2 alone."""


class Trial:
    """Finds the layout that also holds whatever `forward` changes. `built` undoes the trial's effects."""

    def __init__(self, model: BuiltModel, run: Run, layout: Layout) -> None:
        self._module, self._parts, self._run, self._layout = model.module, model.parts, run, layout
        self.built = RestorePoint(model.parts().values())
        self._history = [self._values()]
        """The buffers, extra state and attributes as built, after each of three steps, and at the end."""
        self._steps = 0

    def finding(self) -> Finding[Layout]:
        frozen, constants, objects = self._checksums(), self._constants(), self._objects()
        untrained = frozen_parameters(self._module)
        self._train(1)
        unchanged = same(
            [self._history[0], constants, objects], [self._history[1], self._constants(), self._objects()]
        )
        if unchanged and not frozen:
            return Finding(self._layout)
        self._train(1)
        self._train(1)
        if any(not name.endswith("num_batches_tracked") for name in self._counters):
            self._train(min(MOST_STEPS, _MOST_WORK // sum(p.numel() for p in self._module.parameters())))
        if unfrozen := untrained - frozen_parameters(self._module):
            return Finding(self._layout, unfrozen_error(unfrozen))

        last, saved = self._history[-1], read_tensors(self._module)
        lost = [name for name in saved if name in last and not self._is_steady(name)]
        lost += [name for name, value in self._constants().items() if value != constants.get(name)]
        changed = {spec for spec, sums in self._checksums().items() if sums != frozen[spec]}
        specs = [
            replace(spec, role=buffer_role(saved[spec.names[0]])) if spec in changed else spec
            for spec in self._layout.specs
            if spec.names[0] not in last or _fits(spec, last[spec.names[0]])
        ]
        changed_objects = [
            name for name, own in self._objects().items() if not same(own, objects.get(name, own))
        ]
        if changed_objects and not self._repeats():
            lost += changed_objects
        known = {name for spec in specs for name in spec.names}
        specs += [_spec(name, tensor, "first use") for name, tensor in saved.items() if name not in known]
        carried, uncarried = self._needed_attributes(saved.keys())
        for name, tensor in dense_tensors({name: last[name] for name in sorted(carried)}).items():
            specs.append(_spec(name, tensor, "attribute" if isinstance(last[name], Tensor) else "number"))
        lost += sorted(uncarried)
        return Finding(Layout(tuple(specs)), _lost_state_error(lost) if lost else None)

    def _train(self, steps: int) -> None:
        nudge(self._module)  # A moving average of weights that never move would stay as it is.
        for _ in range(steps):
            self._run(self._steps, True)
            self._steps += 1
        self._history.append(self._values())

    def _needed_attributes(self, saved: Collection[str]) -> tuple[set[str], set[str]]:
        """Return the changed attributes that must be sent, and those that must be but cannot.

        A cache or a log is neither. It may quote the data, and it changes no output.
        """
        first, *later = self._history
        names = {name for values in later for name in values if name not in saved}
        changed = {n for n in names if not all(same(first.get(n, ABSENT), v.get(n, ABSENT)) for v in later)}
        if not changed:
            return set(), set()
        parts = self._parts()
        extra_state = {name: value for name, value in later[-1].items() if "_extra_state" in name}
        trained = RestorePoint(parts.values())
        self.built.restore()
        write_tensors(self._module, extra_state)
        fresh, shared = self._values(), self._saved_addresses()

        def outcome(reset: Collection[str]) -> tuple[list[Any], Values]:
            """What one more step gives if these attributes start as they would in a new round."""
            trained.restore()
            for name in reset:
                value = copied(fresh.get(name, ABSENT), shared)
                set_attribute(parts[_prefix(name)], name.rpartition(".")[2], value)
            results: list[Any] = []
            for training in False, True:
                with Attempt() as attempt:  # The model may not work in eval mode, or without what was reset.
                    results.append(self._outputs(training))
                results.append(type(attempt.error))
            values = self._values()
            return [*results, {name: values.get(name) for name in saved}], values

        (expected, kept), (found, after_reset) = outcome(()), outcome(changed)
        steady = set(filter(self._is_steady, changed))
        buffers = {prefix + n for prefix, part in parts.items() for n, _ in part.named_buffers(recurse=False)}
        carried = steady & self._counters
        for name in steady & buffers:
            if not same(later[0][name], later[-1][name]) or not same(kept.get(name), after_reset.get(name)):
                carried.add(name)
        # A model with a random generator of its own differs whatever is reset.
        if same(found, expected) or not same(outcome(())[0], expected):
            return carried, set()
        lost: set[str] = set()
        for prefix in sorted(set(map(_prefix, changed))):
            own = {name for name in changed if _prefix(name) == prefix}
            if not same(outcome(own)[0], expected):
                carried |= own & steady
                if own - steady and not same(outcome(own - steady)[0], expected):
                    lost |= own - steady
        return carried, lost

    def _repeats(self) -> bool:
        """Whether a step gives the same outputs again, after all that can be restored has been."""
        before, first = RestorePoint(self._parts().values()), self._outputs(True)
        before.restore()
        second = self._outputs(True)
        before.restore()
        return same(first, second)

    def _outputs(self, training: bool) -> Any:
        return copied(tensors_in(self._run(self._steps, training)))

    @cached_property
    def _counters(self) -> set[str]:
        return {name for name in self._history[3] if _is_counter([v.get(name) for v in self._history[:4]])}

    def _is_steady(self, name: str) -> bool:
        """Whether it has been a number or a dense tensor of one shape, since it first had a value."""
        values = [values.get(name) for values in self._history[1:]]
        values = [value for value in values[:-1] if value is not None] + values[-1:]
        numeric = all(isinstance(v, int | float) or _is_dense(v) for v in values)
        return numeric and len({torch.as_tensor(value).shape for value in values}) == 1

    def _values(self) -> Values:
        state = self._module.state_dict(keep_vars=True)
        parameters = set(map(id, self._module.parameters()))
        saved = dense_tensors({name: entry for name, entry in state.items() if id(entry) not in parameters})
        unsaved = {name: value for name, value in self._attributes().items() if name not in state}
        values: Values = copied(unsaved, self._saved_addresses()) | copied(saved)
        return values

    def _objects(self) -> Values:
        """The attributes of other objects that modules hold. These may be shared, and are never restored."""
        others = (item for item in self._attributes().items() if not isinstance(item[1], Tensor | nn.Module))
        return {name: copied(getattr(value, "__dict__", None)) for name, value in others}

    def _attributes(self) -> Values:
        parts = self._parts().items()
        return {prefix + name: value for prefix, part in parts for name, value in attributes(part).items()}

    def _saved_addresses(self) -> set[int]:
        """An attribute that is a view of a saved tensor follows it, as an LSTM's list of its weights does."""
        state = self._module.state_dict()
        saved = (address(entry) for name, entry in state.items() if "_extra_state" not in name)
        return set(filter(None, saved))

    def _checksums(self) -> dict[TensorSpec, list[int]]:
        tensors, specs = read_tensors(self._module), self._layout.having("frozen")
        return dict(zip(specs, checksums([tensors[spec.names[0]] for spec in specs]), strict=True))

    def _constants(self) -> dict[str, bytes]:
        """What the `state_dict` holds besides tensors and numbers."""
        rest = (item for item in entries(self._module.state_dict()) if not dense_tensors(dict([item])))
        return {name: pickle.dumps(leaf) for name, leaf in rest}


@torch.no_grad()
def nudge(module: nn.Module) -> None:
    """Move the trainable parameters a little at random, in place of an optimiser's step."""
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.layout == torch.strided:
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


def _lost_state_error(names: Sequence[str]) -> MismatchError:
    return MismatchError(
        f"The model's forward changes {listing(list(map(repr, names)))}, which cannot be averaged between "
        "clients because it is not a number or a tensor of fixed shape. Keep it in a buffer of fixed shape."
    )


def _is_counter(values: Sequence[Any]) -> bool:
    """Whether these are the values of a counter or a schedule, step by step."""
    if not all(isinstance(v, int | float) or (_is_dense(v) and v.numel() == 1) for v in values):
        return False
    numbers = list(map(float, values))
    differences = [after - before for before, after in pairwise(numbers)]
    ratios = [after / (before or math.nan) for before, after in pairwise(numbers)]
    regular = any(
        all(math.isclose(a, b, rel_tol=1e-4) for a, b in pairwise(s)) for s in (differences, ratios)
    )
    return all(differences) and (regular or all(number.is_integer() for number in numbers))


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in DTYPES.values()


def _fits(spec: TensorSpec, tensor: Tensor) -> bool:
    return (spec.shape, spec.dtype.is_floating_point) == (tensor.shape, tensor.is_floating_point())


def _spec(name: str, tensor: Tensor, origin: Origin) -> TensorSpec:
    return TensorSpec((name,), tuple(tensor.shape), tensor.dtype, buffer_role(tensor), origin)


def _prefix(name: str) -> str:
    return name[: name.rfind(".") + 1]
