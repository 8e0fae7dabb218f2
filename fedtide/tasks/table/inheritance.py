"""The agreement of a run that starts from another's model, whose weights fit only that run's inputs."""

from collections.abc import Mapping

from fedtide.tables.words import label_key, name_key
from fedtide.tasks.table.agreement import about_sites
from fedtide.tasks.table.model import choose_regularisation
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.outliers import check_sites
from fedtide.tasks.table.records import Agreement, Summary
from fedtide_proto.errors import InputError, listing


def inherit(
    options: Options, earlier: Agreement, summaries: Mapping[str, Summary], validates: bool
) -> Agreement:
    """Only the weight decay follows the new sites' rows. A run that `validates` the model trains nothing."""
    if conflict := _conflict(options, earlier, summaries):
        raise InputError(f"start_from: the earlier model {conflict}. Correct that, or leave out start_from.")
    check_sites(options, earlier.features, summaries, regression=not earlier.classes)
    regularisation = earlier.regularisation
    if regularisation:
        rows = sum(summary.rows for summary in summaries.values())
        strength = 1 if options.regularisation is None else options.regularisation
        new = choose_regularisation(
            strength, rows, len(earlier.features), len(earlier.classes), earlier.input_gain
        )
        regularisation = regularisation.model_copy(
            update={"linear_decay": new.linear_decay, "hidden_decay": new.hidden_decay}
        )
    changes = about_sites(options, summaries) | {"regularisation": regularisation, "inherited": True}
    changes |= {"split": "shuffle"} if validates and earlier.split == "shuffle" else {}
    seen = sorted({*earlier.sites, *earlier.earlier_sites} - {*earlier.unseen})
    # An agreement of release 0.2.0 may name no sites, and the model may then have seen any.
    unseen = [id for id in summaries if id not in seen] if validates and earlier.sites else []
    return earlier.model_copy(update=changes | {"earlier_sites": seen, "unseen": unseen})


def _conflict(options: Options, earlier: Agreement, summaries: Mapping[str, Summary]) -> str | None:
    if name_key(earlier.target) != name_key(options.target):
        return f"predicts {earlier.target!r}, and task.target is {options.target!r}"
    if options.kind == ("regression" if earlier.classes else "classification"):
        return f"is not for task.kind = {options.kind!r}"
    if options.classes and {*map(label_key, options.labels)} != {*map(label_key, earlier.classes)}:
        return f"has other labels than task.classes ({listing(earlier.classes) or 'none'})"
    if options.model == "linear" != earlier.model:
        return 'has a hidden layer, and task.model is "linear"'
    used = {name_key(feature.name): feature.name for feature in earlier.features}
    listed = options.named("features")
    held = {id: {name_key(column.name) for column in own.columns} for id, own in summaries.items()}
    for key, name in used.items():
        if key in options.not_features or (listed and key not in listed):
            return f"needs the column {name!r}, which task.ignore or task.features leaves out"
        if lacking := [id for id in held if key not in held[id]]:
            return f"needs the column {name!r}, which is missing at {listing(lacking)}"
    left_out = set(map(name_key, earlier.left_out))
    if new := [name for key, name in listed.items() if key not in used and key not in left_out]:
        return f"has no input for {new[0]!r} of task.features"
    return None
