"""Writes a run's adapter into a folder that peft loads.

python export.py RUN FOLDER
"""

import sys
import tomllib
from pathlib import Path

from safetensors.torch import load_file
from task import build_model
from transformers import AutoTokenizer

run, folder = map(Path, sys.argv[1:])
options = tomllib.loads((run / "experiment.toml").read_text("utf-8"))["task"]
model = build_model(options["base"], options["rank"])
# Not strict, because with save_frozen = false the file holds only what training changed.
model.load_state_dict(load_file(run / "averaged.safetensors"), strict=False)
model.save_pretrained(folder)
AutoTokenizer.from_pretrained(options["base"]).save_pretrained(folder)
