"""Times a simulated round against Apple's pfl and a plain PyTorch loop doing the same work.

python benchmarks/simulator.py [linear] [mlp] [cnn]

FashionMNIST, 250 clients, 10 a round, 5 steps on batches of 16. It needs `pip install pfl==0.6.0`.
Each peer is tried on one thread and on every core, and its better time counts.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy

import fedtide
from fedtide.tasks.fashion_mnist import make_task
from fedtide_client.training.trainer import Trainer

CLIENTS, PER_ROUND, STEPS, BATCH, LR = 250, 10, 5, 16, 0.01
ROUNDS = {"linear": 200, "mlp": 100, "cnn": 8}
WARM_UP, REPEATS = 3, 3
IDS = [str(number) for number in range(CLIENTS)]
EXPERIMENT = f"""
task = {{ name = "fashion-mnist", model = "{{model}}", partition = "majority-label" }}
clients = {{ count = {CLIENTS}, per_round = {PER_ROUND} }}
local = {{ steps = {STEPS}, batch_size = {BATCH}, lr = {LR} }}
strategy = {{ name = "fedavg" }}
evaluation = {{ every = 1_000_000 }}
"""


def network(model):
    return make_task(clients=IDS, seed=0, model=model).model()


@cache
def client_tensors():
    """Return every client's examples as float tensors, which is the best case for the peers."""
    subsets = map(make_task(clients=IDS, seed=0).client_data, IDS)
    return [subset.dataset.take(torch.from_numpy(subset.indices)) for subset in subsets]


def now():
    """Read the wall clock and the CPU clock. Each runner returns both for each of its rounds."""
    return time.perf_counter(), time.process_time()


def run_fedtide(model, rounds):
    train, cpu_times = Trainer.train, []

    def timed_train(*args):  # The ledger has the wall time alone.
        cpu_times.append(time.process_time())
        return train(*args)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Trainer, "train", timed_train):
        experiment, out = Path(folder, "experiment.toml"), Path(folder, "run")
        # One round more, since the last is followed by an evaluation, which the peers do not make.
        experiment.write_text(f"rounds = {rounds + 1}" + EXPERIMENT.replace("{model}", model))
        fedtide.simulate(experiment, out=out, device="cpu")
        ledger = [json.loads(line) for line in (out / "rounds.jsonl").read_text().splitlines()]
    return [(line["time"], cpu) for line, cpu in zip(ledger[:-1], cpu_times[1:], strict=True)]


def run_loop(model, rounds):
    net, data, ends = network(model), client_tensors(), []
    optimizer = torch.optim.SGD(net.parameters(), lr=LR)
    server = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    for _ in range(rounds):
        total = {name: torch.zeros_like(tensor) for name, tensor in server.items()}
        for inputs, targets in random.sample(data, PER_ROUND):
            net.load_state_dict(server)
            for rows in torch.randint(len(targets), (STEPS, BATCH)):
                optimizer.zero_grad()
                cross_entropy(net(inputs[rows]), targets[rows]).backward()
                optimizer.step()
            for name, tensor in net.state_dict().items():
                total[name].add_(tensor, alpha=1 / PER_ROUND)
        server = total
        ends.append(now())
    return ends


def run_pfl(model, rounds):
    net, ends = network(model), []
    net.loss = lambda inputs, targets: cross_entropy(net(inputs), targets)
    net.metrics = lambda inputs, targets: {"loss": Weighted(net.loss(inputs, targets).item(), 1)}

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(now())
            return False, Metrics()

    data = FederatedDataset.from_slices(client_tensors(), get_user_sampler("random", list(range(CLIENTS))))
    FederatedAveraging().run(
        # It evaluates in the first round alone, which is part of the warm-up.
        NNAlgorithmParams(rounds, evaluation_frequency=10**9, train_cohort_size=PER_ROUND, val_cohort_size=0),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=None, local_learning_rate=LR, local_batch_size=BATCH, local_num_steps=STEPS
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return ends


def measure(runner, threads, model):
    """Return a round's wall and CPU time in ms, after the warm-up."""
    torch.set_num_threads(threads)
    ends = runner(model, WARM_UP + ROUNDS[model])
    return [
        1000 * (end - start) / ROUNDS[model] for start, end in zip(ends[WARM_UP - 1], ends[-1], strict=True)
    ]


def compare(model):
    cores = sorted({1, os.cpu_count()})
    runners = [(run_fedtide, 1), *((peer, threads) for peer in (run_pfl, run_loop) for threads in cores)]
    # The runs are interleaved, so that a slow period of the machine affects all alike.
    trials = zip(*([measure(*runner, model) for runner in runners] for _ in range(REPEATS)), strict=True)
    medians = [tuple(map(statistics.median, zip(*trial, strict=True))) for trial in trials]
    ours, pfl, loop = medians[0], min(medians[1 : 1 + len(cores)]), min(medians[1 + len(cores) :])
    times = [f"{wall:.1f} ({cpu:.1f})" for wall, cpu in (ours, pfl, loop)]
    return [model, *times, f"{pfl[0] / ours[0]:.1f}", f"{loop[0] / ours[0]:.1f}"]


if __name__ == "__main__":
    os.environ["PFL_PYTORCH_DEVICE"] = "cpu"
    results = [compare(model) for model in sys.argv[1:] or ROUNDS]
    print(f"Milliseconds a round, wall (CPU), the median of {REPEATS} runs")
    header = ["Model", "Fedtide", "pfl", "Plain loop", "× pfl's speed", "× the loop's"]
    for cells in (header, *results):
        print("|", " | ".join(cells), "|")
