import numpy as np
import pandas as pd
import pytest

from support.tables import warned


def hospital(seed, rows=200, ill=0.45, older=0):
    draw = np.random.default_rng(seed)
    y = (draw.random(rows) < ill).astype(int)
    return pd.DataFrame(
        {
            "age": draw.normal(50 + older + 6 * y, 9).round(),
            "pulse": draw.normal(150 - older - 18 * y, 22).round(),
            "chol": draw.normal(240, 50, rows).round(),
            "scan": np.where(draw.random(rows) < 0.25 + 0.45 * y, draw.choice([6, 7], rows), 3),
            "angina": (draw.random(rows) < 0.15 + 0.45 * y).astype(int),
            "sugar": (draw.random(rows) < 0.15).astype(int),
            "sex": draw.choice(["male", "female"], rows),
            "y": y,
        }
    )


def consortium(seed=0, **changes):
    sites = {"oslo": (300, 0.45, 0), "lyon": (250, 0.2, -8), "bern": (120, 0.9, 10), "kyiv": (200, 0.7, 5)}
    frames = {id: hospital([seed, at], *own) for at, (id, own) in enumerate(sites.items())}
    return frames | {id: frames[id].assign(**columns) for id, columns in changes.items()}


@pytest.mark.parametrize("seed", range(8))
def test_sites_with_other_base_rates_and_patients_are_not_named(tmp_path, seed):
    frames = consortium(seed) | {
        "tiny": hospital(seed, 12),
        "well": hospital(seed, 60, 0),
        "one": hospital(1, 1),
    }
    frames = {id: own.assign(city=id, beds=len(own), region=id < "m") for id, own in frames.items()}
    assert warned(tmp_path, frames) == []


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"scan": lambda own: own.scan.map({3: 1, 6: 2, 7: 3})}, "codes"),
        ({"sugar": lambda own: own.sugar + 1}, "codes"),
        ({"sugar": lambda own: own.sugar.mask(own.index < 40, -9)}, "codes"),
        ({"sex": lambda own: own.sex.str[0]}, "codes"),
        ({"angina": lambda own: 1 - own.angina}, "codes"),
        ({"chol": 0}, "constant"),
        ({"chol": 240}, "constant"),
        ({"sugar": 0}, "constant"),
        ({"y": lambda own: 1 - own.y}, "labels"),
        ({"y": lambda own: own.y + 1}, "labels"),
        ({"y": lambda own: np.roll(own.y, 1)}, "labels"),
    ],
)
@pytest.mark.parametrize("site", ["oslo", "kyiv"])
def test_a_site_that_disagrees_is_named_with_its_column(tmp_path, site, change, kind):
    frames = consortium(**{site: change})
    assert warned(tmp_path, frames) == [(kind, *change, [site])]
    assert warned(tmp_path, frames, accept_outliers=list(change)) == []


def test_other_spellings_of_the_same_codes_agree(tmp_path):
    spelt = {"sugar": lambda own: own.sugar.map({0: "N", 1: "Y"}), "sex": lambda own: own.sex.str.upper()}
    frames = consortium(lyon=spelt | {"y": lambda own: own.y == 1, "scan": lambda own: own.scan * 1.0})
    assert warned(tmp_path, frames | {"lyon": frames["lyon"].rename(columns=str.upper)}) == []


def test_a_flag_that_is_rare_everywhere_may_be_absent_at_a_site(tmp_path):
    rare = {"sugar": lambda own: (own.index % 40 == 0).astype(int)}
    assert warned(tmp_path, consortium(oslo=rare, lyon=rare, kyiv=rare, bern={"sugar": 0})) == []


def test_of_two_sites_that_contradict_each_other_both_are_named(tmp_path):
    frames = {
        "a": hospital(0),
        "b": hospital(1).assign(y=lambda own: 1 - own.y, sex=lambda own: own.sex.str[0]),
    }
    assert [(kind, sorted(sites)) for kind, _, sites in warned(tmp_path, frames)] == [
        ("codes", ["a", "b"]),
        ("labels", ["a", "b"]),
    ]


def test_an_inverted_site_is_named_even_if_it_has_most_of_the_rows(tmp_path):
    frames = consortium() | {"huge": hospital(9, 5000).assign(y=lambda own: 1 - own.y)}
    assert warned(tmp_path, frames) == [("labels", "y", ["huge"])]


def test_two_sites_with_one_mistake_do_not_hide_each_other(tmp_path):
    wrong = {"y": lambda own: 1 - own.y, "scan": lambda own: own.scan.map({3: 1, 6: 2, 7: 3}), "chol": 0}
    frames = consortium(oslo=wrong, kyiv=wrong) | {"rome": hospital(7)}
    assert [sorted(sites) for *_, sites in warned(tmp_path, frames)] == [["kyiv", "oslo"]] * 3


@pytest.mark.parametrize("kind", ["classes", "quantity"])
def test_swapped_classes_and_a_reversed_quantity_are_found(tmp_path, kind):
    def site(seed, mix):
        draw = np.random.default_rng(seed)
        y = draw.choice(3, 150, p=mix) if kind == "classes" else draw.normal(mix[0] * 2, 1, 150)
        return pd.DataFrame({"u": draw.normal(y, 0.7), "v": draw.normal(y == 1, 0.7), "y": y})

    frames = {"a": site(0, [0.8, 0.2, 0]), "b": site(1, [0, 0.3, 0.7]), "c": site(2, [0.3, 0.3, 0.4])}
    frames |= {"d": site(3, [0.2, 0.6, 0.2]), "e": site(4, [0.4, 0.2, 0.4])}
    assert warned(tmp_path, frames) == []
    y = frames["d"].y.map({0: 0, 1: 2, 2: 1}) if kind == "classes" else -frames["d"].y
    assert warned(tmp_path, frames | {"d": frames["d"].assign(y=y)}) == [("labels", "y", ["d"])]


def test_labels_that_follow_nothing_anywhere_name_nobody(tmp_path):
    draw = np.random.default_rng(0)
    noise = (
        pd.DataFrame(draw.normal(size=(40, 10))).add_prefix("x").assign(y=[0, 1] * 20) for _ in range(30)
    )
    assert warned(tmp_path, dict(zip(map(str, range(30)), noise, strict=True))) == []
