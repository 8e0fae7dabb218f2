"""What a stage sees of a round, and the protocol that every stage follows.

    plan:    eligible -> select -> prepare                                  [clients train]
    commit:  protect -> screen -> weigh -> aggregate -> optimize -> step -> average

Stages are immutable. Whatever one remembers is in its state, a nested dict of arrays, tensors and
numbers that a checkpoint can hold. A stage never writes into a state: it returns a new one.
Clients are their positions on the roster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, IntEnum, StrEnum, auto
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.errors import InputError
from fedtide_proto.randomness import generator

if TYPE_CHECKING:  # `fedtide diagnose` uses this module, and starts faster without torch.
    import torch

    from fedtide_proto.messages.training import LocalWork, Update
    from fedtide_proto.model_layout import ModelState

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
StageState = Mapping[str, Any]

Value = TypeVar("Value")
_Element = TypeVar("_Element", bound=np.generic)


def changed(array: NDArray[_Element], where: Mask | Indices | list[int], values: Any) -> NDArray[_Element]:
    """A copy of `array` with `values` put at `where`."""
    copy = array.copy()
    copy[where] = values
    return copy


class History(NamedTuple):
    """Each client's participation in earlier rounds. Round numbers start at 1, and 0 means never."""

    first_reachable: Indices
    last_reachable: Indices
    last_asked: Indices
    last_counted: Indices
    times_counted: Indices
    added_after: Indices
    """The rounds that had finished when the client was added to the roster."""

    @classmethod
    def blank(cls, clients: int) -> Self:
        return cls(*(np.zeros(clients, np.int64) for _ in cls._fields))

    def after(self, round: int, reachable: Mask, asked: Indices, counted: Indices) -> History:
        return History(
            changed(self.first_reachable, reachable & (self.first_reachable == 0), round),
            changed(self.last_reachable, reachable, round),
            changed(self.last_asked, asked, round),
            changed(self.last_counted, counted, round),
            changed(self.times_counted, counted, self.times_counted[counted] + 1),
            self.added_after,
        )

    def grown(self, added: int, round: int) -> History:
        new = History.blank(added)._replace(added_after=np.full(added, round))
        return History(*map(np.append, self, new))


@dataclass(frozen=True)
class Declared:
    """What the experiment says about availability."""

    cycle: int | None = None
    inclusion_probability: Floats | None = None


@dataclass(frozen=True)
class Round:
    """What is known when a round starts."""

    number: int
    model: ModelState
    """x: the server's model, in float64."""
    dtype: torch.dtype
    """The precision in which models and updates travel."""
    reachable: Mask
    target: Floats
    """p: each client's weight in the objective."""
    cohort: int
    """How many clients to ask, if that many are reachable."""
    members: int
    """How many clients the roster has, without those that were removed."""
    history: History
    window_start: int
    window_end: int
    holds_model: bool
    """Whether the model stays fixed until the window closes."""
    learnt_cycle: int | None
    declared: Declared
    seed: int
    in_place: bool = False
    """Whether a stage may write into its old state, to save memory. Nothing will read that state again."""
    warms_up: bool = False
    """Whether the round belongs to the warm-up, in which the model takes FedAvg's steps."""
    examples: Floats | None = None
    """Each client's number of examples, or 0 where that is not known."""
    owed: Floats | None = None
    """The influence that each client has lately been due, over what it has had, beyond chance."""

    @property
    def closes_window(self) -> bool:
        return self.number == self.window_end

    def random(self, purpose: str) -> np.random.Generator:
        """A generator that depends on the seed, the purpose and the round, and on nothing else."""
        return generator(self.seed, purpose, self.number)


@dataclass(frozen=True)
class Plan:
    """Whom a round asks, and for what."""

    round: Round
    asked: Indices
    work: LocalWork
    shifts: Mapping[int, torch.Tensor] = field(default_factory=dict)
    """What each client adds to its gradients."""
    parameters: torch.Tensor | None = None
    """What the clients train from, if not the server's model."""
    clip: float | None = None
    """The norm to which clients clip their own updates, if that changes from round to round."""


class Missed(StrEnum):
    """Why an asked client was not counted."""

    DEADLINE = "deadline"
    DISCONNECTED = "disconnected"
    LOST = "lost"
    SURPLUS = "surplus"
    TOO_FEW = "too-few"
    ERROR = "error"
    MALFORMED = "malformed"
    NON_FINITE = "non-finite"
    EXAMPLES = "example-count"
    TOO_LARGE = "too-large"
    SET_ASIDE = "set-aside"
    UNCONFIRMED = "unconfirmed"
    BUDGET_SPENT = "budget-spent"
    NO_STEPS = "no-steps"


REJECTIONS = frozenset(
    {Missed.ERROR, Missed.MALFORMED, Missed.NON_FINITE, Missed.EXAMPLES, Missed.TOO_LARGE, Missed.SET_ASIDE}
)
"""The client answered, but with something unusable."""


class Miss(NamedTuple):
    reason: Missed
    detail: str


class Base(NamedTuple):
    """The model at which a late update was computed."""

    round: int
    """The round that asked for the update."""
    parameters: torch.Tensor
    """As they were sent."""
    lr: float = 0.0
    """That round's step size, which `Algorithm.commit` fills in."""


class Sum(NamedTuple, Generic[Value]):
    """All that the server learns from a secure sum."""

    value: Value
    """The weighted mean of the members' values."""
    members: Sequence[int]
    weights: Sequence[float]


@dataclass
class Attribution:
    """Whose updates make up the direction d, if it holds remembered ones."""

    weights: Floats
    """Each client's weight in d, with what is remembered of it."""
    due: Floats | None = None
    """The weight that each should have had, if the weighting can make up for the difference later."""
    equal_steps: float | None = None
    """Set if each update was scaled to what this many local steps would have given."""


@dataclass
class Notes:
    """What the stages say about a round, for its record."""

    update_norm: float = 0.0
    basis: str | None = None
    """Where the weighting's inclusion probabilities came from."""
    imbalance: float | None = None
    """Set when the round closes a window."""
    amplified: bool = False
    influence: dict[int, float] | None = None
    """How much each client has moved the model since the last round that had this."""
    contraction: float | None = None
    """The share of the way to the optimum that d covers, if updates respond to the model predictably."""
    extrapolates: bool = False
    """Whether what is remembered of a client says what it would send at any model."""
    lowered: Mapping[int, float] = field(default_factory=dict)
    """The share of each client's weight that a defence against attackers took away."""


@dataclass
class Step:
    """A round on its way through the stages. Each reads what earlier ones have set, and sets its own part."""

    plan: Plan
    updates: dict[int, Update]
    """The updates that count, in roster order."""
    model: ModelState
    average: ModelState
    late: Mapping[int, Base] = field(default_factory=dict)
    """Those of `updates` that an earlier round asked for."""
    missed: dict[int, Miss] = field(default_factory=dict)
    shares: Mapping[int, float] | None = None
    """Set if only a mean is known, taken with these weights. It then stands for each of `updates`."""
    scale: float = 1.0
    """What that mean was then multiplied by."""
    to_forget: list[int] = field(default_factory=list)
    """Clients whose remembered updates must stop acting before this round's are aggregated."""
    reusable: Callable[[torch.Tensor], bool] = lambda tensor: False
    """Whether the old model or average may be written into: `round.in_place`, and no stage has kept it."""
    weights: Floats = field(default_factory=lambda: np.zeros(0))
    """q, for each of `updates`."""
    direction: torch.Tensor | None = None
    """d, or None if the model takes no step."""
    attribution: Attribution | None = None
    """None if each client's part in d is just its weight."""
    notes: Notes = field(default_factory=Notes)

    @property
    def round(self) -> Round:
        return self.plan.round

    @property
    def counted(self) -> Indices:
        return np.fromiter(self.updates, np.int64, len(self.updates))

    @property
    def steps(self) -> Floats:
        """The local steps behind each of `updates`. Where they are not known, those that were asked for."""
        asked = self.plan.work.steps or self.plan.work.epochs or 1
        return np.array([update.steps or asked for update in self.updates.values()], np.float64)

    @property
    def deltas(self) -> Mapping[int, torch.Tensor]:
        """A large update may be read from disk each time, so take them one at a time."""
        return _Deltas(self.updates)


class _Deltas(Mapping[int, "torch.Tensor"]):
    def __init__(self, updates: Mapping[int, Update]) -> None:
        self._updates = updates

    def __getitem__(self, client: int) -> torch.Tensor:
        return self._updates[client].delta

    def __contains__(self, client: object) -> bool:
        return client in self._updates

    def __iter__(self) -> Iterator[int]:
        return iter(self._updates)

    def __len__(self) -> int:
        return len(self._updates)


class Phase(IntEnum):
    """Stages run in this order."""

    PROTECT = auto()
    """For [privacy], which replaces the updates before any other stage can see them."""
    SELECT = auto()
    SCREEN = auto()
    WEIGH = auto()
    AGGREGATE = auto()
    OPTIMIZE = auto()
    STEP = auto()
    AVERAGE = auto()


class Need(Flag):
    """What a stage relies on. A run that cannot give it is refused before round 1."""

    NOTHING = 0
    SINGLE_UPDATES = auto()
    """Each client's own update, and not only their sum."""
    FRESH_UPDATES = auto()
    """Updates that were computed at this round's model."""
    PLAIN_SGD = auto()
    """Updates that are sums of raw gradients."""
    HELD_MODEL = auto()
    """A model that stays fixed through a window."""
    LOCAL_STEP = auto()
    """Clients that let the server change their local step."""
    PROBABILITIES = auto()
    """Each client's chance of being counted."""
    OWN_WEIGHTS = auto()
    """Weights that need not be in proportion to the target."""


class Stage:
    """One part of a method. Every method here has a default that does nothing.

    `init` and `update` give the stage's first and next state. Subclass `Selection`, `Weighting`,
    `Aggregation` or `ServerOptimizer` if one of them fits, and otherwise set `phase` and write `apply`.
    optional.py has what a stage may also say about itself.
    """

    phase = Phase.AGGREGATE
    needs = Need.NOTHING
    in_warmup = False
    """Whether it acts during the warm-up, which is otherwise plain FedAvg."""
    per_client: tuple[str, ...] | None = None
    """The keys of its state that are arrays with an entry for each client. None if that is not known."""

    def init(self, clients: int) -> StageState:
        return {}

    def eligible(self, state: StageState, round: Round) -> Mask:
        """Those of `round.reachable` that may be asked."""
        return round.reachable

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        """The plan, with this stage's part filled in."""
        return plan

    def apply(self, state: StageState, step: Step) -> StageState:
        """Set this stage's part of `step`. The state that it returns goes on to `update`."""
        return state

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        """The state after a round in which the `counted` among the `asked` replied validly."""
        return state

    def grow(self, state: StageState, added: int) -> StageState:
        """The state with `added` more clients at the end of the roster."""
        new = self.init(added)
        return {**state, **{key: np.concatenate([state[key], new[key]]) for key in self._client_keys(state)}}

    def forget(self, state: StageState, client: int) -> StageState:
        """The state as if this client had never taken part."""
        new, where = self.init(1), np.array([client])
        return {**state, **{key: changed(state[key], where, new[key]) for key in self._client_keys(state)}}

    def working_vectors(self, members: int, cohort: int) -> int:
        """How many more model-sized vectors it holds at the peak of a round. One of float64 counts twice."""
        return 0

    def _client_keys(self, state: StageState) -> tuple[str, ...]:
        if self.per_client is None and state:
            raise InputError(
                f"The roster cannot change, because the stage {type(self).__name__} does not say which parts "
                "of its state belong to a client. Give it `per_client`, or the methods `grow` and `forget`."
            )
        return self.per_client or ()
