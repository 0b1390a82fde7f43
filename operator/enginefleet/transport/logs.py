"""Logs as one JSON object a line."""

import json
import logging
import os
from datetime import UTC, datetime

from enginefleet.api.names import DEBUG_ENV
from enginefleet.api.revision import Revision, Stamp

_FIELDS = ("namespace", "fleet", "kind", "request_id", "version", "serial", "code")
"""What a line may be given as `extra`."""


def about(weights: Revision | Stamp | None) -> dict[str, object]:
    return {"version": weights.version, "serial": weights.serial} if weights else {}


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in _FIELDS},
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}, default=str)


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    if os.environ.get(DEBUG_ENV) == "1":
        # Only ours: libraries log headers at this level.
        for package in ("enginefleet", "enginefleet_engine"):
            logging.getLogger(package).setLevel(logging.DEBUG)
