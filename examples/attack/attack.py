"""Attacks on a simulation. The last clients of the roster send made-up updates, and see all the others'.

fedtide simulate examples/attack
fedtide simulate examples/attack --set strategy.rule=median --set strategy.attack=alie

To add an attack, write a function from a `View` and a strength to an update, and list it in `ATTACKS`.
"""

from dataclasses import dataclass, replace
from inspect import signature
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

import fedtide
from fedtide.stages import RECIPES, Phase


@dataclass
class View:
    """What the attackers know. Vectors are flat, and `honest` and `own` have a row for each client."""

    round: int
    honest: Tensor
    """The honest updates of this round, or of the last that had any."""
    own: Tensor
    """What the attackers' own training gave."""
    model: Tensor
    start: Tensor
    drift: Tensor
    """The direction in which the model has lately been moving, with a norm of 1."""
    usual_norm: float
    """Of an honest update."""


def none(view, strength):
    return view.own


def inner_product(view, strength):
    """Xie, Koyejo and Gupta, 2019. With a strength of 1, it flips the sign."""
    return -strength * view.honest.mean(0)


def alie(view, strength):
    """A little is enough (Baruch, Baruch and Goldberg, 2019)."""
    return view.honest.mean(0) + strength * view.honest.std(0, correction=0)


def mimic(view, strength):
    """Karimireddy, He and Jaggi, 2022."""
    return strength * view.honest[0]


def hidden(view, strength):
    """Aimed at `auto`'s filter: real updates, and under them a steady push that undoes the training.

    The push is at a right angle to the drift, along which the filter looks most closely.
    """
    push = view.start - view.model
    push -= (push @ view.drift) * view.drift
    return view.own + strength * view.usual_norm * normalize(push, dim=0)


ATTACKS = {attack.__name__: attack for attack in (none, inner_product, alie, mimic, hidden)}


@dataclass(frozen=True)
class Attack(fedtide.Stage):
    """Replaces the updates of the last `count` clients, before any other stage sees them."""

    phase = Phase.PROTECT
    in_warmup = True
    per_client = ()

    make_up: object
    strength: float
    count: int

    def apply(self, state, step):
        first, deltas = len(step.round.target) - self.count, step.deltas
        model = step.round.model.parameters.to(step.round.dtype)
        state = _followed(state, model, step.round.number, [deltas[n] for n in deltas if n < first])
        if (attackers := [n for n in deltas if n >= first]) and "honest" in state:
            own, drift = (
                torch.stack([deltas[n] for n in attackers]),
                normalize(state["near"] - state["far"], dim=0),
            )
            view = View(step.round.number, state["honest"], own, model, state["start"], drift, state["norm"])
            for n, delta in zip(attackers, self.make_up(view, self.strength).expand_as(own), strict=True):
                step.updates[n] = replace(step.updates[n], delta=delta.clone())
        return state


def _followed(state, model, round, honest):
    """The state after one more round. Its two averages of the model differ by the drift."""
    rate = min(1.0, 10 / round)
    near = state.get("near", model).lerp(model, rate)
    state = {"start": model.clone(), **state, "near": near, "far": state.get("far", near).lerp(near, rate)}
    if not honest:
        return state
    norm = float(torch.stack(honest).norm(dim=1).median())
    return state | {
        "honest": torch.stack(honest),
        "norm": norm + (1 - rate) * (state.get("norm", norm) - norm),
    }


def attacked(
    rule: Literal[*RECIPES] = "auto",
    attackers: int = 4,
    liars: int = 4,
    attack: Literal[*ATTACKS] = "hidden",
    strength: float = 1.0,
):
    """The method `rule`, set to withstand so many `attackers` if it can, while `liars` clients attack."""
    method = RECIPES[rule]
    recipe = method(attackers) if "attackers" in signature(method).parameters else method()
    return recipe.replace(attack=Attack(ATTACKS[attack], strength, liars))
