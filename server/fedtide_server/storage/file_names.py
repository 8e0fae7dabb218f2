"""The format and file names of a run directory, apart so that reading one does not import torch."""

FORMAT = 1
METADATA = "run.json"
EXPERIMENT = "experiment.toml"
AGREEMENT = "agreement.json"
DESCRIPTION = "description.json"
WARNINGS = "warnings.json"
LEDGER = "rounds.jsonl"
MODEL = "model.safetensors"
AVERAGED = "averaged.safetensors"
BEST = "best.safetensors"
SITES = "sites.json"
DELIVERY = "delivery.json"
ACCOUNTS = "privacy-accounts"
CHECKPOINT = "checkpoint"
CONFIRMED_BEST = f"{CHECKPOINT}/confirmed-best.safetensors"
ROSTER_CHANGES = "roster.jsonl"
ANSWERS = "answers.json"
STATUS = "status.json"
PAUSE = ".pause"
STOP = ".stop"
LOCK = ".lock"


def attributes_of(model_file: str) -> str:
    """The file for what `forward` changes outside the `state_dict`. Its keys describe the tensors."""
    return model_file.removesuffix(".safetensors") + ".attributes.safetensors"
