from pathlib import Path

from fedtide.flower import experiment_client

app = experiment_client(Path(__file__).parent)
