"""What was done, with what, and what left the sites: the part of a report for a paper or an ethics board."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

from fedtide.analysis.formatting import format_spending
from fedtide.analysis.redaction import shown
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun
from fedtide_server.storage.file_names import (
    AGREEMENT,
    AVERAGED,
    BEST,
    DESCRIPTION,
    EXPERIMENT,
    LEDGER,
    MODEL,
    SITES,
    WARNINGS,
)

HASHED = EXPERIMENT, BEST, AVERAGED, MODEL, AGREEMENT, LEDGER, SITES, DESCRIPTION
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
DISCLOSURES = {
    "counts": "its numbers of examples and of any local steps",
    "evaluations": "metrics and counts of scores on its held-out data",
    "summaries": "summaries of its table's columns",
    "descriptions": "a description of its columns, also by the target",
}


def methods(log: RunLog) -> dict[str, str]:
    """Sentences by topic."""
    topics = {
        "Study": _study(log),
        "Training": _training(log),
        "Evaluation": _evaluation(log),
        "Privacy": _privacy(log.run),
        "What sites sent": _sent(log),
        "Software": _software(log.run),
    }
    return {topic: text for topic, sentences in topics.items() if (text := " ".join(sentences))}


def hashes(run: StoredRun) -> dict[str, str]:
    """The SHA-256 of each file. A password in the experiment could be guessed from that file's."""
    found = {"study": str(run.metadata["study"])} if run.metadata.get("study") else {}
    for name in HASHED[run.experiment.may_hold_secrets :]:
        with suppress(OSError), (run.path / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _study(log: RunLog) -> Iterator[str]:
    run = log.run
    clients = f"{run.roster.size:,} {'simulated ' * run.simulated}clients"
    yield f"The task is {shown(run.experiment.task.name)}, with {clients}."
    if run.experiment.start_from:
        yield f"It starts from the model {shown(run.settings['start_from'])}."
    if not log.rounds:
        yield "Nothing was trained."
    elif objective := run.metadata.get("objective"):
        yield f"The objective is {objective}."
    yield f"The seed is {run.experiment.seed}."


def _training(log: RunLog) -> Iterator[str]:
    if not log.rounds:
        return
    run, local = log.run, log.run.experiment.local
    model = f"model of {size:,} parameters" if (size := run.metadata.get("parameters")) else "model"
    strategy = shown(run.experiment.strategy.name)
    yield f"The {model} was trained for {log.rounds:,} rounds with the strategy {strategy}."
    yield f"The server asked for {log.asked:,} updates, and missed {log.missed.total() or 'none'}."
    work = f"local.epochs = {local.epochs:,}" if local.epochs else f"local.steps = {local.steps:,}"
    work += f" and the learning rate {local.lr:g}"
    if run.metadata.get("engine") == "own":
        yield f"The task's own loop made each update, and was given {work}."
    else:
        optimizer = "DP-" * (run.settings.get("privacy.unit") == "example") + OPTIMIZERS[local.optimizer]
        yield f"Each used {optimizer} with the batch size {local.batch_size}, {work}."
    if personal := run.settings.get("local.personal"):
        yield f"The tensors {shown(personal)} were each site's own, and never left it."
    if run.settings.get("task.site_intercept"):
        yield "Each site had an intercept of its own, which never left it."
    if attackers := run.method.get("attackers"):
        yield f"The aggregation was set to withstand {attackers:,} dishonest clients."
    if run.roster.changes:
        yield "The roster or the settings changed during the run, as the diagnosis lists."


def _evaluation(log: RunLog) -> Iterator[str]:
    sites = log.sites
    if log.metrics:
        data = "the clients' held-out data" if "coverage" in log.metrics else "the server's test data"
        yield f"Models were evaluated on {data} every {log.run.experiment.evaluation.every:,} rounds."
    if best := log.best:
        yield f"That of round {best['round']:,} had the best {best['metric']}, and was kept."
    if sites.overall.get("scores"):
        yield "At the end, each site scored its model on its own held-out data."
    if sites.means("tuned") or sites.means("alone"):
        yield "It chose that model on other examples, and kept the shared one unless another clearly won."
    if any(own.get("intervals") for own in sites.scored.values()):
        yield "The intervals are at 95%. They cover the chance in the held-out examples, and not in training."
    if sites.outcomes():
        yield "The gain is the loss of training alone minus the model's, on the same examples."


def _privacy(run: StoredRun) -> Iterator[str]:
    if run.privacy and run.privacy["unit"] == "client":
        yield "The models are differentially private with respect to all of one client's data (DP-FTRL)."
        yield "The server adds the noise, and so must be trusted."
    elif run.privacy:
        yield "Each site's updates are differentially private with respect to one training example (DP-SGD)."
        yield "The site adds the noise itself. For a person with several examples, the guarantee is weaker."
    else:
        yield "There is no differential privacy, so what the sites send, and any model, can reveal data."
    if run.privacy:
        yield format_spending(run.privacy)
        yield "Other runs on the same data add to that."
    if run.secure_aggregation:
        least = (run.metadata.get("privacy") or {}).get("min_cohort", "several")
        yield f"Under secure aggregation, the server sees only sums over {least} or more clients."
        yield "It is trusted to follow the protocol, and sums of different rounds may single a client out."
    if run.is_private:
        yield "The protocols and their code have had no outside audit."
    if run.simulated:
        yield "This run was a simulation, whose processes held all clients' data."


def _sent(log: RunLog) -> Iterator[str]:
    run, sent = log.run, list[str]()
    if log.rounds:
        sent.append("masked model updates" if run.secure_aggregation else "model updates")
        sent += [] if "privacy.unit" in run.settings else ["training losses"]
    has = {
        "counts": True,
        "evaluations": bool("coverage" in log.metrics or log.sites.scored or log.sites.pooled),
        "summaries": bool(run.description) or (run.path / AGREEMENT).exists(),
        "descriptions": bool(run.description) or (run.path / WARNINGS).exists(),
    }
    allowed = run.settings.get("privacy.disclose", ()) if run.is_private else DISCLOSURES
    sent += [text for kind, text in DISCLOSURES.items() if has[kind] and kind in allowed]
    if log.probes:
        sent.append("random projections of gradients")
    yield f"Fedtide sends no examples. Each site sent {'; '.join(sent) or 'nothing about its data'}."
    if run.experiment.task.name == "table" and (least := run.settings.get("task.min_rows")):
        yield f"A category needs {least} rows at a site to be reported."
    yield "The server also saw who was online and when, and how long each reply took."


def _software(run: StoredRun) -> Iterator[str]:
    if versions := run.metadata.get("versions"):
        yield ", ".join(f"{name} {version}" for name, version in versions.items()) + "."
    for key in "carrier", "device", "workers", "engine":
        if run.metadata.get(key):
            yield f"{key.replace('carrier', 'transport').capitalize()}: {shown(run.metadata[key])}."
