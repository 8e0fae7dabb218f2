from pathlib import Path

from fedtide.flower import experiment_server

app = experiment_server(Path(__file__).parent)
