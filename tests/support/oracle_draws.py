"""Whole experiments drawn at random, each with a known optimum. A new feature adds a function to FEATURES."""

from dataclasses import dataclass, field

import numpy as np

from support.liars import LIES

DIAMETER = 10.0
"""The clients' centres lie on a segment of this length, or near it."""
MOST_STEPS = 5_000
"""Local steps in a whole experiment, which keeps it to about a second."""


@dataclass
class Draw:
    """Clients are in the order of their centres, and sizes and availability follow that order."""

    seed: int
    count: int = 0
    """Of the first roster. The arrays also have the clients that are added later."""
    keys: dict = field(default_factory=dict)
    centres: np.ndarray = None
    curvatures: np.ndarray = None
    sizes: np.ndarray = None
    start: list = None
    noise: float = 0.0
    large: bool = False
    has_buffer: bool = False
    has_personal: bool = False
    own_loop: str | None = None
    loader_batch: int | None = None
    steps: float = 1
    """That a client takes in a round, on average."""
    resume_at: int | None = None
    added: list = field(default_factory=list)
    removed: list = field(default_factory=list)
    trace: np.ndarray = None
    workers: int = 1
    liars: list = field(default_factory=list)
    lies: list = field(default_factory=list)

    @property
    def rounds(self):
        return self.keys["rounds"]

    @property
    def cohort(self):
        return self.keys.get("clients.per_round", self.count)

    @property
    def sums_only(self):
        crowded = self.large and len(self.centres) > 64
        private = self.keys.get("privacy.secure_aggregation") or self.keys.get("privacy.unit") == "client"
        return bool(crowded or private or "server.memory_budget_gb" in self.keys)

    @property
    def is_round(self):
        """Whether one curvature describes every client in every direction."""
        return not np.ptp(self.curvatures)

    def target(self):
        given = self.keys.get("clients.target", "uniform")
        weights = {"uniform": np.ones(len(self.sizes)), "examples": self.sizes}.get(str(given), given)
        weights = np.array(weights, float)
        weights[self.removed] = 0
        return weights / weights.sum()

    @property
    def attackers_share(self):
        return np.sort(self.target())[::-1][: self.keys.get("strategy.attackers", 0)].sum()

    def optimum(self):
        weights = self.target()[:, None] * self.curvatures
        return (weights * self.centres).sum(0) / weights.sum(0)


def fleet(draw, random):
    draw.count = int(random.choice([random.integers(2, 9), random.integers(9, 70), random.integers(70, 301)]))
    draw.keys["rounds"] = int(random.integers(80, 260))
    if random.random() < 0.15:
        draw.resume_at = int(random.uniform(0.1, 0.6) * draw.rounds)
    if draw.resume_at and random.random() < 0.4:
        draw.added = list(range(draw.count, draw.count + int(random.integers(1, draw.count + 1))))
    if draw.resume_at and draw.count > 4 and random.random() < 0.4:
        draw.removed = list(range(int(random.integers(1, draw.count // 3 + 1))))


def losses(draw, random):
    total, dimensions = draw.count + len(draw.added), int(random.choice([1, 1, 2, 5]))
    places = [
        np.linspace(0, 1, total),
        np.sort(random.random(total)),
        1.0 * (np.arange(total) >= random.integers(1, total)),
    ][random.integers(3)]
    along, across = np.linalg.qr(random.normal(size=(dimensions, dimensions)))[0][[0, -1]]
    bend = (dimensions > 1) * np.sin(np.pi * places) / 3
    draw.centres = DIAMETER * (np.outer(places, along) + np.outer(bend, across))
    draw.start = (random.choice([-10, -3, 1, 14]) * along + (dimensions > 1) * 3 * across).tolist()
    draw.curvatures = np.ones((total, dimensions))
    if random.random() < 0.25:
        draw.curvatures *= random.uniform(0.6, 1.4, dimensions) * random.uniform(0.9, 1.1, (total, 1))
    draw.noise, draw.large, draw.has_buffer = (
        random.choice([0, 0, 1]),
        *(random.random(2) < [0.2, 0.1]).tolist(),
    )


def sizes(draw, random):
    total = len(draw.centres)
    growing = np.geomspace(8, 8 * random.choice([3, 20]), total)
    one_large = np.r_[np.full(total - 1, 8), 8 * min(total, 30)]
    draw.sizes = [np.full(total, 16), growing, growing[::-1], one_large][random.integers(4)].astype(int)
    draw.keys["clients.target"] = str(random.choice(["uniform", "examples"]))
    if not draw.added and random.random() < 0.1:
        draw.keys["clients.target"] = np.geomspace(1, 5, total).tolist()


def local_training(draw, random):
    kind = random.choice(["steps", "epochs", "own steps", "own epochs", "pass"], p=[0.4, 0.3, 0.1, 0.1, 0.1])
    draw.keys["local.batch_size"] = 16
    draw.own_loop = {"own steps": "steps", "own epochs": "steps", "pass": "pass"}.get(kind)
    if kind in ("steps", "own steps"):
        draw.steps = draw.keys["local.steps"] = int(random.choice([1, 2, 5]))
    else:
        draw.keys["local.epochs"] = 1
        draw.loader_batch = 8 if kind == "epochs" and random.random() < 0.2 else None
        draw.steps = np.ceil(draw.sizes / (draw.loader_batch or 16)).mean()
    draw.keys["local.lr"] = min(0.5, float(random.uniform(0.15, 0.8)) / draw.steps)
    schedule = random.choice(["constant", "cosine", "linear", "decay", "rise"], p=[0.6, 0.1, 0.1, 0.1, 0.1])
    draw.keys |= {
        "constant": {},
        "decay": {"local.lr_decay": 0.5, "local.lr_decay_every": draw.rounds // 3},
        "rise": {"local.lr_warmup": draw.rounds // 10},
    }.get(schedule, {"local.schedule": str(schedule)})
    if random.random() < 0.15:
        draw.keys["warmup.rounds"] = int(random.uniform(0.1, 0.6) * draw.rounds)


def cohorts(draw, random):
    affordable = max(3, int(MOST_STEPS / draw.rounds / draw.steps))
    if len(draw.centres) > affordable or random.random() < 0.3:
        draw.keys["clients.per_round"] = min(draw.count, int(random.integers(2, affordable + 1)))


def availability(draw, random):
    kind, groups = (
        random.choice(["always", "cycle", "bernoulli", "markov", "trace"]),
        int(random.integers(2, 6)),
    )
    groups, longest = min(groups, draw.count), draw.rounds // random.choice([2, 5, 15])
    rates = np.geomspace(0.9, random.choice([0.05, 0.2, 0.9]), groups)
    keys = {
        "cycle": {"groups": groups, "rounds_online": int(max(1, longest // groups))},
        "bernoulli": {"groups": groups, "probability": rates.tolist()},
        "markov": {"groups": groups, "rounds_online": 5.0, "rounds_offline": (1 + 2 / rates).tolist()},
    }.get(kind, {})
    if kind == "trace":  # Days of unequal length, with nights in which nobody is online.
        block, time = np.arange(draw.count) * groups // draw.count, np.arange(draw.rounds)[:, None] / longest
        draw.trace = (time - 0.5 * block / groups) % 1 < 0.5 - 0.3 * block / groups
    keys["kind"] = str(kind)
    some = int(random.integers(1, draw.count // 2 + 1))
    if random.random() < 0.2:
        keys["join"] = {f"0-{some - 1}": int(random.uniform(0.1, 1.05) * draw.rounds)}
    if random.random() < 0.25:
        keys["leave"] = {f"{draw.count - some}-{draw.count - 1}": int(random.uniform(0.05, 1) * draw.rounds)}
    if random.random() < 0.1:
        keys["lost"] = 0.2
    draw.keys |= {f"availability.{key}": value for key, value in keys.items()}


def privacy(draw, random):
    """With so large an ε and so wide a clip that neither hides a wrong objective."""
    kind = random.choice(["none", "secure", "client", "example"], p=[0.77, 0.12, 0.07, 0.04])
    if kind == "secure" and min(draw.cohort, draw.count - len(draw.removed)) >= 3:
        draw.keys["privacy.secure_aggregation"] = True
    elif kind == "client" or (kind == "example" and not draw.own_loop and not draw.loader_batch):
        draw.has_buffer = False
        terms = {"unit": str(kind), "epsilon": 1e9 if kind == "client" else 1e6, "delta": 1e-5, "clip": 50.0}
        draw.keys |= {f"privacy.{key}": value for key, value in terms.items()}
        draw.keys["privacy.rounds"] = draw.rounds
        if kind == "example":
            draw.keys["clients.per_round"] = min(draw.cohort, 4)
            draw.keys["privacy.turns"] = draw.rounds
    else:
        return
    if draw.keys["clients.target"] == "examples" or random.random() < 0.5:
        draw.keys["privacy.disclose"] = ["counts"]


def server(draw, random):
    if random.random() < 0.1:
        draw.keys["server.compression"] = True
    if not draw.sums_only and random.random() < 0.05:
        draw.keys["server.memory_budget_gb"] = 1e-9
    private = "privacy.secure_aggregation" in draw.keys or "privacy.unit" in draw.keys
    if not private and random.random() < 0.1:
        draw.keys["availability.seconds"] = np.geomspace(1, 5, min(draw.count, 4)).tolist()
        draw.keys["server.buffer"] = int(random.integers(1, draw.cohort // 2 + 2))


def early_stopping(draw, random):
    draw.keys["evaluation.every"] = int(random.integers(3, 10))
    if not draw.resume_at and random.random() < 0.1:
        draw.keys["evaluation.stop_after"] = int(random.integers(3, 6))


def workers(draw, random):
    draw.workers = 2 if random.random() < 0.08 else 1


def attackers(draw, random):
    """They have at most an eighth of the target, so that the optimum still tells much."""
    refused = {"privacy.secure_aggregation", "warmup.rounds", "server.memory_budget_gb"} & draw.keys.keys()
    if (
        refused
        or draw.keys.get("privacy.unit") == "client"
        or len(draw.centres) > 150
        or random.random() < 0.65
    ):
        return
    most = np.count_nonzero(np.sort(draw.target())[::-1].cumsum() <= 1 / 8)
    if most := min(most, draw.count // 8):
        count = draw.keys["strategy.attackers"] = int(random.integers(1, most + 1))
        draw.liars = random.choice(draw.count, random.integers(count + 1) or count, replace=False).tolist()
        draw.workers = 1  # The lies are patched into this process.
        draw.lies = random.choice(list(LIES), random.integers(4), replace=False).tolist()


def personal_layers(draw, random):
    if random.random() < 0.12:
        draw.has_personal, draw.keys["local.personal"] = True, ["own"]


FEATURES = [
    fleet,
    losses,
    sizes,
    local_training,
    cohorts,
    availability,
    privacy,
    server,
    early_stopping,
    workers,
    attackers,
    personal_layers,
]


def drawn(seed):
    draw = Draw(seed, keys={"seed": seed})
    for place, feature in enumerate(FEATURES):
        feature(draw, np.random.default_rng([seed, place]))
    draw.keys["clients.count"] = draw.count
    return draw
