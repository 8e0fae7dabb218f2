"""How much a survey asks of a client."""

from typing import Literal

from flwr.app import ConfigRecord, RecordDict

Detail = Literal["summary", "profile", "description"]
"""What the agreement needs; also what compares a site with the others; also what describes it to people."""


def with_detail(request: RecordDict, detail: Detail) -> RecordDict:
    request["survey"] = ConfigRecord({"detail": detail})
    return request


def read_detail(request: RecordDict) -> Detail:
    asked = (request.get("survey") or ConfigRecord()).get("detail")
    return "description" if asked == "description" else "profile" if asked == "profile" else "summary"
