"""A run's curves as TensorBoard events."""

from functools import partial
from pathlib import Path

from fedtide_proto.errors import InputError
from fedtide_server.ledger.record import RoundRecord


class TensorBoard:
    """Call it with each round's record, and close it at the end."""

    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError(
                "--tensorboard needs TensorBoard. Install it with: pip install tensorboard"
            ) from None
        self._open = partial(SummaryWriter, str(folder), flush_secs=10)
        self._writer: SummaryWriter | None = None

    def __call__(self, record: RoundRecord) -> None:
        # Purging hides the rounds after a checkpoint, which a resumed run does again.
        self._writer = self._writer or self._open(purge_step=record.round)
        scalars = {
            "train/loss": record.train_loss,
            "train/update_norm": record.update_norm,
            "train/lr": record.lr,
            "clients/reachable": record.reachable,
            "clients/counted": len(record.weights),
            **{f"train/{name}": value for name, value in (record.train_metrics or {}).items()},
            **{f"evaluation/{name}": value for name, value in (record.metrics or {}).items()},
        }
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, record.round)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
