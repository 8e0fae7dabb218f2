"""The LoRA example against a plain PyTorch loop, and the memory that evaluation takes.

python benchmarks/fine_tuning.py [rounds] [memory]

It downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB) once.
"""

import multiprocessing
import resource
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean

import psutil
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fedtide
from fedtide_client.data.batches import BatchSampler, Examples
from fedtide_proto.messages.training import LocalWork

EXAMPLE = Path(__file__).parents[1] / "examples/lora"
OFFICES = ["auckland", "singapore", "dublin", "toronto"]
ROUNDS = 6


class PlainLoop:
    """The example's round as one would write it without Fedtide."""

    def __init__(self, model):
        self._model = model.train()
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def round(self, clients):
        """Each client is a list of batches."""
        start = [parameter.detach().clone() for parameter in self._trained]
        totals = [torch.zeros_like(parameter) for parameter in start]
        for batches in clients:
            self._set(start)
            optimizer = torch.optim.AdamW(self._trained, lr=0.002, weight_decay=0.01)
            for batch in batches:
                optimizer.zero_grad()
                self._model(**batch).loss.backward()
                torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
                optimizer.step()
            for total, parameter in zip(totals, self._trained, strict=True):
                total.add_(parameter.detach(), alpha=1 / len(clients))
        self._set(totals)

    @torch.no_grad()
    def _set(self, values):
        for parameter, value in zip(self._trained, values, strict=True):
            parameter.copy_(value)


def example_task(rank: int = 8, evaluate: bool = False):
    task = runpy.run_path(str(EXAMPLE / "task.py"))["make_task"](rank=rank)
    return task if evaluate else replace(task, test_data=None)


def language_task(rank: int = 8, evaluate: bool = False):
    """A small model with GPT-2's vocabulary, so that its scores take nearly all the memory."""
    tokens = torch.randint(50257, (256, 32), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    return fedtide.Task(
        model=lambda: GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2)),
        client_data=lambda office: rows[:32],
        test_data=(lambda: rows) if evaluate else None,
    )


def _processor_seconds():
    """Of this process and all below it, whether or not they have ended."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [own, *own.children(recursive=True)])


def _batches(task, client, round):
    """Those that Fedtide trains on, since the time depends on how far each is padded."""
    sampler = BatchSampler(Examples.of_client(task, 0, client), None, 0, round, client)
    return [columns for [(_, (columns, _))] in sampler.steps(LocalWork(round, 0, 16, 0.002, epochs=1))]


def _against_plain_loop(label, train, **options):
    """The plain loop repeats each round as it ends, so that both see the machine at the same speed."""
    task, marks, plain_seconds = example_task(), [], []
    batches = {(id, n): _batches(task, id, n) for id in OFFICES for n in range(1, ROUNDS + 1)}
    plain = PlainLoop(task.model())
    torch.set_num_threads(1)
    plain.round([batches[OFFICES[0], 1][:2]])

    def on_round(record):
        if record.round == 1:  # Start-up and the first round do not count.
            marks.append(_processor_seconds())
            return
        began = time.thread_time()
        plain.round([batches[id, record.round] for id in record.weights])
        plain_seconds.append(time.thread_time() - began)
        if record.round == ROUNDS:
            marks.append(_processor_seconds())

    overrides = {"rounds": ROUNDS, "task.name": f"{__file__}:example_task"}
    with tempfile.TemporaryDirectory() as out:
        train(EXAMPLE, overrides=overrides, out=out, device="cpu", on_round=on_round, **options)
    theirs = mean(plain_seconds)
    ours = (marks[1] - marks[0]) / (ROUNDS - 1) - theirs
    print(f"  {label:<10}{ours:5.2f} s, plain loop {theirs:5.2f} s: {ours / theirs:.2f} ×", flush=True)


def rounds():
    print("Processor time of a round, the server's included: 2 clients, 6 steps each, no evaluation")
    _against_plain_loop("simulated", fedtide.simulate)
    _against_plain_loop("over gRPC", fedtide.run, processes=1)


def _peak_gigabytes(task, evaluate):
    overrides = {"rounds": 1, "task.name": f"{__file__}:{task}", "task.evaluate": evaluate}
    with tempfile.TemporaryDirectory() as out:
        fedtide.simulate(EXAMPLE, overrides=overrides, out=out, device="cpu")
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def memory():
    print("Peak memory of a simulated round, in a new process each")
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for task in "example_task", "language_task":
            training, both = pool.map(_peak_gigabytes, [task] * 2, [False, True])
            print(f"  {task:<15}{training:5.2f} GB without evaluation, {both:5.2f} GB with it", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("rounds", "memory"):
        {"rounds": rounds, "memory": memory}[name]()
