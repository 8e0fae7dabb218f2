"""What `fedtide site show` tells a site's owner about a study. All of it may have come from the server."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import unified_diff
from hashlib import sha256
from importlib.util import decode_source, find_spec
from typing import Any

from fedtide.experiment.privacy import terms_of
from fedtide.experiment.sources import imports
from fedtide.experiment.study import Study
from fedtide.site.settings import SITE_FILE, SiteSettings
from fedtide.site.studies import Studies
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import apart_from

TRUST = (
    "Approved code is trusted, and is not sandboxed. It runs as this user, and can read or send whatever "
    "this user can, including the site's key."
)
_LONGEST_COMPARED = 5_000
"""Lines. Comparing can take time that grows with their square."""


def review(studies: Studies, hash: str, settings: SiteSettings) -> str:
    study, standing = studies.load(hash), studies.standings[hash]
    decided = "not answered"
    if "decision" in standing:
        decided = f"{standing['decision']} by the site's {standing['by']}"
    description = study.experiment.study and study.experiment.study.description
    sections = {
        f"Study {hash}": [f"Offered at {standing['offered'][:19]} UTC, and {decided}."],
        "The server's description": _quoted(description or ""),
        "Settings": _settings(study),
        "Left to the server": _free(study),
        "From this site": _from_site(study, settings),
        **{f"File {name}": _quoted(_text(name, data)) for name, data in study.files.items()},
        **_difference(studies, study),
        "What would leave this site": _leaving(study),
    }
    blocks = (
        [title, *(f"  {line}" for line in lines)] for title, own in sections.items() if (lines := list(own))
    )
    return "\n\n".join("\n".join(map(_harmless, block)) for block in blocks)


def _harmless(line: str) -> str:
    """No terminal command, line break or change of direction survives, so no text can hide."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in line)


def _quoted(text: str) -> list[str]:
    lines = text.removesuffix("\n").split("\n") if text else []
    return [f"{number:>4} | {line}" for number, line in enumerate(lines, 1)]


def _text(name: str, data: bytes) -> str:
    """Python's source is decoded as Python will, which follows any `coding` line."""
    with suppress(ValueError, SyntaxError, LookupError):
        return (decode_source(data) if name.endswith(".py") else data.decode()) or "\n"
    return f"({len(data):,} bytes that are not text, with the SHA-256 {sha256(data).hexdigest()})"


def _settings(study: Study) -> Iterator[str]:
    for table, value in study.settings.items():
        own: Mapping[str, Any] = value if isinstance(value, dict) else {"": value}
        for key in own if table != "study" else ():
            yield f"{table}{key and '.'}{key} = {json.dumps(own[key], ensure_ascii=False)}"


def _free(study: Study) -> Iterator[str]:
    """What `Guard` cannot hold to the settings."""
    experiment = study.experiment
    yield "The step size, the model's values, corrections to its gradients, and the server's waiting."
    if experiment.rounds and experiment.evaluation.sites is not False:
        yield f"For how many turns the site trains models of its own at the end, up to {experiment.rounds:,}."
    if study.has_own_strategy:
        yield "The proximal term mu, since the strategy is the server's own."
    if experiment.local.epochs and study.evens_steps:
        yield "The steps that the epochs take, which follow all sites' sizes: at least one for each epoch."
    if experiment.task.name == "table":
        yield "Which allowed columns are used, their scaling and categories, and the weight decay."
        yield "The width of any hidden layer" + ("." if experiment.start_from else ", up to task.hidden.")


def _from_site(study: Study, settings: SiteSettings) -> Iterator[str]:
    for key in dict.fromkeys([*study.site_options, *settings.task]):
        if key in settings.task:
            value = json.dumps(settings.task[key], ensure_ascii=False, default=str)
            yield f"task.{key} = {value}" + (
                "" if key in study.site_options else ", if the task has that option"
            )
        else:
            yield f"task.{key} is left to each site, and {SITE_FILE} does not give it."
    if settings.privacy:
        floor = settings.privacy.model_dump(exclude_defaults=True, exclude={"clip"})
        yield f"Approved or not, it runs only if it meets the site's [privacy]: {json.dumps(floor)}"
    if settings.policy.tasks and (objections := settings.policy.objections(study, settings.task)):
        yield f"The site's policy does not cover it, because {' and '.join(objections)}."
    if missing := missing_packages(study):
        yield f"It imports packages that are not installed, and Fedtide installs none: {', '.join(missing)}"


def missing_packages(study: Study) -> list[str]:
    """Looking for a top-level name imports nothing. The code may well do without some of them."""
    module = study.experiment.task.name.rpartition(":")[0]
    modules = [
        found for name, data in study.files.items() if name.endswith(".py") for found in imports(name, data)
    ]
    tops = {found.partition(".")[0] for found in ([] if module.endswith(".py") else [module]) + modules}
    own = {name.partition("/")[0].removesuffix(".py") for name in study.files}
    return sorted(top for top in tops - own - {*sys.modules} if top.isidentifier() and not find_spec(top))


def _difference(studies: Studies, study: Study) -> dict[str, list[str]]:
    approved = {own["approved"]: hash for hash, own in studies.standings.items() if "approved" in own}
    if not (times := [time for time, hash in approved.items() if hash != study.hash]):
        return {}
    title = f"Difference from the last approved study, {approved[max(times)][:12]}"
    try:
        last = studies.load(approved[max(times)])
    except InputError as error:
        return {title: [str(error)]}
    before, after = list(_settings(last)), list(_settings(study))
    lines = [f"-{line}" for line in before if line not in after] + [
        f"+{line}" for line in after if line not in before
    ]
    for name in sorted({*last.files, *study.files}):
        if last.files.get(name) == study.files.get(name):
            continue
        if name not in last.files or name not in study.files:
            lines.append(f"The file {name} is {'new' if name in study.files else 'gone'}.")
            continue
        old, new = (_text(name, own.files[name]).split("\n") for own in (last, study))
        changes = (
            list(unified_diff(old, new, name, name, lineterm=""))
            if len(old + new) < _LONGEST_COMPARED
            else []
        )
        lines += changes or [f"The file {name} has changed."]
    return {title: lines or ["The settings and the files are the same."]}


def _leaving(study: Study) -> Iterator[str]:
    experiment, terms = study.experiment, terms_of(study.experiment)
    local, is_table, own_code = experiment.local, experiment.task.name == "table", ":" in experiment.task.name
    if is_table:
        fewest = (experiment.task.model_extra or {}).get("min_rows", 5)
        yield f"A summary: the columns' names, means, spreads and categories, none from under {fewest} rows."
        if terms.discloses("descriptions"):
            yield "Statistics that " + (
                "describe each column." if experiment.describes else "compare the sites."
            )
    elif own_code and terms.discloses("summaries"):
        yield "Any summary that the task's `describe` makes."
    if experiment.rounds:
        work = f"{local.epochs} epochs" if local.epochs else f"{local.steps} steps"
        loss = "" if terms.unit else ", with its training loss"
        work += f" at batch size {local.batch_size}"
        yield f"An update of the model in each of up to {experiment.rounds:,} rounds, from {work}{loss}."
    if experiment.rounds or experiment.start_from:
        yield from ["The number of examples."] if terms.discloses("counts") else []
        yield from ["Metrics of the models on this site's data."] if terms.discloses("evaluations") else []
    if local.personal:
        yield f"Not the tensors that match {', '.join(local.personal)}, which stay here."
    if experiment.probes and experiment.probes.every:
        yield f"Every {experiment.probes.every} rounds, sketches of its gradients."
    if terms.secure_aggregation:
        yield f"The server sees updates and metrics only in sums of {terms.min_cohort} or more sites."
    if terms.unit:
        noise = (
            "This site adds the noise"
            if terms.unit == "example"
            else "The server is trusted to add the noise"
        )
        yield f"{noise}: {terms.guarantee}{apart_from(terms.disclose)}."
    if experiment.rounds and not terms.protects_updates:
        yield "It has no [privacy], so the server sees each update as it is."
    if own_code:
        yield TRUST
