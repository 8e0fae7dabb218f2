from pathlib import Path

import pytest

import fedtide

EXAMPLE = Path(__file__).parents[2] / "examples/attack"


def accuracy(out, **keys):
    overrides = {"rounds": 90, "evaluation.every": 90} | {f"strategy.{key}": own for key, own in keys.items()}
    return fedtide.simulate(EXAMPLE, overrides=overrides, out=out, workers=1).metrics["averaged_accuracy"]


@pytest.mark.parametrize("attack", ["inner_product", "hidden"])
def test_auto_withstands_the_attack(tmp_path, attack):
    assert accuracy(tmp_path, attack=attack) > 0.85


def test_the_rounds_median_does_not(tmp_path):
    assert accuracy(tmp_path, rule="median") < 0.6


def test_an_unknown_attack_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(fedtide.FedtideError, match=r"strategy\.attack.*mimic"):
        accuracy(tmp_path, attack="typo")
