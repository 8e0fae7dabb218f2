"""Times a simulated round against Apple's pfl and a plain PyTorch loop doing the same work.

python benchmarks/simulator.py [WORKLOAD ...]

Ten of 250 clients train in a round, on batches of 16: for 5 steps, or for one epoch over 8 to 600 examples.
All three train the same cohorts, each in a process of its own. A peer is tried on one thread and on every
core, and its better time counts. It needs `pip install pfl==0.6.0`.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import psutil
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
from workloads import BUILT_IN, CLIENTS, OWN, pin, pin_workers

import fedtide

PER_ROUND, STEPS, BATCH, LR = 10, 5, 16, 0.01
WARM_UP, REPEATS = 2, int(os.environ.get("REPEATS", "3"))


def run_fedtide(name, workload, data):
    """Under its default settings. It returns when each round ended, the cohorts, and the engine."""
    experiment = {
        # One round more, since the last is followed by an evaluation, which the peers do not make.
        "rounds": WARM_UP + workload.rounds + 1,
        "clients": {"count": CLIENTS, "per_round": PER_ROUND, "target": "examples"},
        "local": {"batch_size": BATCH, "lr": LR, **({"epochs": 1} if workload.epochs else {"steps": STEPS})},
        "strategy": {"name": "fedavg"},
        "evaluation": {"every": 1_000_000},
    }
    task = None
    if workload.inputs:
        task = fedtide.Task(
            model=workload.model, loss=cross_entropy, client_data=lambda id: TensorDataset(*data[int(id)])
        )
    else:
        experiment["task"] = {"name": "fashion-mnist", "model": name, "partition": "majority-label"}
    with tempfile.TemporaryDirectory() as folder:
        out = fedtide.simulate(
            experiment, task=task, out=folder, device="cpu", on_round=pin_workers
        ).directory
        lines = [json.loads(line) for line in (out / "rounds.jsonl").read_text().splitlines()[:-1]]
        facts = json.loads(Path(out, "run.json").read_text())
    cohorts = [list(map(int, line["asked"])) for line in lines]
    return [line["time"] for line in lines], cohorts, f"{facts['engine']} × {facts['workers']}"


def run_loop(workload, data, cohorts):
    net, ends = workload.model(), []
    optimizer = torch.optim.SGD(net.parameters(), lr=LR)
    server = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    for cohort in cohorts:
        total = {name: torch.zeros_like(tensor, dtype=torch.float32) for name, tensor in server.items()}
        examples = sum(len(data[client][1]) for client in cohort)
        for inputs, targets in map(data.__getitem__, cohort):
            net.load_state_dict(server)
            count = len(targets)
            for rows in (
                torch.randperm(count).split(BATCH)
                if workload.epochs
                else torch.randint(count, (STEPS, BATCH))
            ):
                optimizer.zero_grad()
                cross_entropy(net(inputs[rows]), targets[rows]).backward()
                optimizer.step()
            for name, tensor in net.state_dict().items():
                total[name].add_(tensor, alpha=count / examples)
        server = total
        ends.append(time.perf_counter())
    return ends


def run_pfl(workload, data, cohorts):
    net, ends = workload.model(), []
    net.loss = lambda inputs, targets: cross_entropy(net(inputs), targets)
    net.metrics = lambda inputs, targets: {"loss": Weighted(net.loss(inputs, targets).item(), 1)}

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(time.perf_counter())
            return False, Metrics()

    data = FederatedDataset.from_slices(data, chain(*cohorts, cohorts[0]).__next__)
    epochs, steps = (1, None) if workload.epochs else (None, STEPS)
    FederatedAveraging().run(
        # It evaluates in the first round alone, which is part of the warm-up.
        NNAlgorithmParams(
            len(cohorts), evaluation_frequency=10**9, train_cohort_size=PER_ROUND, val_cohort_size=0
        ),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=epochs, local_learning_rate=LR, local_batch_size=BATCH, local_num_steps=steps
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return ends


def apart(threads, runner, *arguments):
    """In a process of its own, since one runner's threads and freed memory change the speed of the next."""

    def run():
        torch.set_num_threads(threads)
        before = {thread.id for thread in psutil.Process().threads()}
        torch.ones(2**20).sum()  # It starts torch's threads.
        pin([thread.id for thread in psutil.Process().threads() if thread.id not in before])
        sink.send(runner(*arguments))

    results, sink = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sink.close()
    found = results.recv()
    process.join()
    return found


def compare(name, workload):
    """The engine, and the milliseconds of a round for Fedtide, pfl and the plain loop."""
    data, cores, trials = workload.tensors(), sorted({1, os.cpu_count()}), []
    # The runs are interleaved, so that a slow period of the machine affects all alike.
    for _ in range(REPEATS):
        ours, cohorts, engine = apart(1, run_fedtide, name, workload, data)
        peers = [apart(n, peer, workload, data, cohorts) for peer in (run_pfl, run_loop) for n in cores]
        trials.append([1000 * (ends[-1] - ends[WARM_UP - 1]) / workload.rounds for ends in (ours, *peers)])
    ours, *peers = map(statistics.median, zip(*trials, strict=True))
    return engine, ours, min(peers[: len(cores)]), min(peers[len(cores) :])


def main(workloads):
    os.environ["PFL_PYTORCH_DEVICE"] = "cpu"
    torch.set_num_threads(1)  # A pool of threads would not survive the forks.
    torch.optim.SGD([torch.zeros(1)])  # Its first use imports for seconds.
    print(f"Milliseconds a round, the median of {REPEATS} runs")
    print(
        "| Workload | Engine × workers | Fedtide | pfl | Plain loop | × pfl's speed | × the better peer's |"
    )
    ratios = []
    for name, workload in workloads.items():
        engine, ours, pfl, loop = compare(name, workload)
        figures = " | ".join(f"{n:.1f}" for n in (ours, pfl, loop))
        print(
            f"| {name} | {engine} | {figures} | {pfl / ours:.2f} | {min(pfl, loop) / ours:.2f} |", flush=True
        )
        ratios += [min(pfl, loop) / ours] if workload.inputs else []
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"Without the built-in tasks, the least is {min(ratios):.2f} and the geometric mean {mean:.2f}."
        )


if __name__ == "__main__":
    known = BUILT_IN | OWN
    main({name: known[name] for name in sys.argv[1:] or known})
