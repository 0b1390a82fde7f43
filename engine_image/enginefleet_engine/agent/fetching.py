"""A child process that turns a source into a draft."""

from pathlib import Path

from enginefleet.api.base import Json
from enginefleet.api.errors import FleetError, SourceUnavailableError
from enginefleet.weights import sources
from enginefleet.weights.sources.layouts import LAYOUTS
from enginefleet.weights.store import Draft, reporting_full_disk
from enginefleet_engine.agent.child import answer


def fetch(source: str, downloads: str, destination: str, kind: str = "model") -> Json:
    try:
        with reporting_full_disk(), sources.reading(source, Path(downloads), LAYOUTS[kind]) as found:
            folder, pinned = found
            draft = Draft(Path(destination), folder.outline)
            for chunk in folder.data():
                draft.append(chunk)
        return {"digest": draft.finish().digest, "pinned": pinned}
    except FleetError as error:
        raise type(error)(f"{source}: {error}") from error
    except Exception as error:  # Each source's library has exceptions of its own.
        raise SourceUnavailableError(f"{source}: {type(error).__name__}: {error}") from error


if __name__ == "__main__":
    answer(fetch)
