"""The format and file names of a run directory, apart so that reading one does not import torch."""

FORMAT = 1
METADATA = "run.json"
EXPERIMENT = "experiment.toml"
AGREEMENT = "agreement.json"
LEDGER = "rounds.jsonl"
MODEL = "model.safetensors"
AVERAGED = "averaged.safetensors"
CHECKPOINT = "checkpoint"
