"""The times at which a client is willing to work."""

import re
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from fedtide_proto.errors import InputError
from fedtide_proto.wire import fleet_pb2

_DAY = 86_400
_CLOCK = r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?"
_NUMBER = r"(\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class OnlineHours:
    """Spans of seconds within a repeating period: a local day, or a short cycle for trials."""

    spans: tuple[tuple[float, float], ...]
    period: float | None
    """None is the local day."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """`22:00-06:00`, several of them with commas, or `0-20/100`: seconds 0 to 20 of every 100."""
        plain = text.replace(" ", "").replace("–", "-")
        if cycle := re.fullmatch(f"{_NUMBER}-{_NUMBER}/{_NUMBER}", plain):
            start, end, period = map(float, cycle.groups())
            if start != end and max(start, end) <= period:
                return cls(((start, end),), period)
        matches = [re.fullmatch(f"{_CLOCK}-{_CLOCK}", part) for part in plain.split(",")]
        spans = tuple((_seconds(*m.groups()[:3]), _seconds(*m.groups()[3:])) for m in matches if m)
        if len(spans) < len(matches) or any(start == end or max(start, end) > _DAY for start, end in spans):
            raise InputError(
                f"--online {text!r} is not a span of time. Write local hours such as 22:00-06:00, "
                "or seconds of a short cycle such as 0-20/100."
            )
        return cls(spans, None)

    def at(self, timestamp: float) -> bool:
        second = self._phase(timestamp)
        return any(
            start <= second < end if start < end else not end <= second < start for start, end in self.spans
        )

    def counted_from(self, timestamp: float) -> fleet_pb2.OnlineHours:
        period, second = self.period or _DAY, self._phase(timestamp)
        return fleet_pb2.OnlineHours(
            period=period,
            starts=[(start - second) % period for start, _ in self.spans],
            lengths=[end - start if start < end else end - start + period for start, end in self.spans],
        )

    def _phase(self, timestamp: float) -> float:
        if self.period:
            return timestamp % self.period
        local = datetime.fromtimestamp(timestamp)
        return _seconds(local.hour, local.minute, local.second)

    def now(self) -> bool:
        return self.at(time.time())


def _seconds(hours: str | int, minutes: str | int, seconds: str | int | None) -> float:
    return int(hours) * 3600 + int(minutes) * 60 + int(seconds or 0)
