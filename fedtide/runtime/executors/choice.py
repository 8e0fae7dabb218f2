"""Sets up the workers of a simulation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import site_policy, terms_of
from fedtide.experiment.schema import FROM_PYTHON, Experiment
from fedtide.experiment.task import load_task
from fedtide.runtime.executors import ranks
from fedtide.runtime.executors.in_process import InProcess
from fedtide.runtime.executors.keeping import Keeping
from fedtide.runtime.executors.local import LocalWorkers
from fedtide.runtime.executors.pool import Pool
from fedtide.runtime.executors.worker import serve
from fedtide.runtime.processes import device_of, device_slots
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_server.storage.run_directory import RunDirectory


@contextmanager
def executor_for(
    prepared: Prepared, directory: RunDirectory, device: str, workers: int | None, cores: int | None = None
) -> Iterator[Keeping]:
    """Without `workers`, it uses as many as pay, on at most so many `cores`. Under torchrun, the ranks."""
    experiment, source, run = prepared.experiment, prepared.task.source, directory.path.absolute()
    own = _clients(experiment, source, run, device, 0)
    with ExitStack() as stack:
        starter = None
        if links := stack.enter_context(ranks.joined()):
            mark = None
            if terms_of(experiment).unit == "example":
                folder = site_policy(experiment, run).accounts_folder()
                folder.mkdir(0o700, parents=True, exist_ok=True)
                mark = stack.enter_context(NamedTemporaryFile(dir=folder, prefix=".ranks-")).name
            for link in links:
                link.send({"run": str(run), "mark": mark})
        else:
            # A task that has a name is loaded again, so it need not be one that can be pickled.
            given = source if experiment.task.name == FROM_PYTHON else None
            starter = LocalWorkers(
                own,
                partial(_clients, experiment, given, run, device),
                workers or device_slots(device, experiment.local.threads, cores),
                None if workers else lambda count: directory.add_metadata({"workers": count}),
            )
            stack.enter_context(starter)
        pool = Pool(own, experiment.rounds, links, starter)
        yield Keeping(pool, run)
        pool.stop()


def follow(prepared: Prepared, device: str) -> Path:
    """Work for rank 0 until its run has ended, and return that run's directory."""
    number = ranks.place().on_machine
    with ranks.joined() as [link]:
        told, _ = link.receive()

        def build() -> InProcess:
            if told["mark"] and not Path(told["mark"]).exists():
                raise InputError(
                    f"Any rank may train a client, so all must see its privacy account, and one cannot see "
                    f"{Path(told['mark']).parent}. Put --out on a file system that the machines share."
                )
            return _clients(prepared.experiment, prepared.task.source, Path(told["run"]), device, number)

        serve(link, build, prepared.task.shared)
    return Path(told["run"])


def _clients(
    experiment: Experiment, source: Task | SurveyedTask | None, run: Path, device: str, number: int
) -> InProcess:
    source = source or load_task(experiment).source
    return InProcess(source, device_of(device, number), site_policy(experiment, run))
