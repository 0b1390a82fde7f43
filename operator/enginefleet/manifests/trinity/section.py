"""Reading a config one setting at a time.

Only what is read gets resolved, so an unset variable elsewhere is harmless and a key elsewhere stays
unseen. Whatever was never read is what the import leaves out.
"""

import io
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NoReturn

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from enginefleet.api.base import MAX_INT64, describe
from enginefleet.manifests.errors import ManifestError
from enginefleet.manifests.limits import explaining_yaml, read_limited

MAX_VALUES = 10_000  # OmegaConf's default, and so Trinity's.
MAX_RESOLVING_SECONDS = 2

_LIKE_OMEGACONF = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Section:
    def __init__(self, node: DictConfig, path: str = "") -> None:
        self._node, self._path = node, path
        self._used: set[object] = set()
        self._reasons: dict[object, str] = {}
        self._children: dict[str, list[Section]] = {}

    @classmethod
    def load(cls, file: BinaryIO) -> "Section":
        content = io.BytesIO(read_limited(file))
        try:
            with explaining_yaml(), _explaining(None):
                root = OmegaConf.load(content, max_yaml_expanded_nodes=MAX_VALUES)
        except OSError:  # OmegaConf's answer to a file that is one number.
            root = None
        if not isinstance(root, DictConfig):
            raise ManifestError("the file is not a Trinity config: it must be a mapping")
        return cls(root)

    def field(self, key: object) -> str:
        return f"{self._path}.{key}" if self._path else str(key)

    def refuse(self, key: str, cause: str) -> NoReturn:
        raise ManifestError(f"{self.field(key)}: {cause}")

    def written(self) -> dict[Any, Any]:
        """The settings with nothing resolved."""
        return OmegaConf.to_container(self._node)  # type: ignore[return-value]

    def take[T](self, key: str, kind: type[T]) -> T | None:
        """Reads a setting that the manifests carry over."""
        self._used.add(key)
        return self.peek(key, kind)

    def peek[T](self, key: str, kind: type[T]) -> T | None:
        """Reads a setting that still counts as left out."""
        with _explaining(self.field(key)):
            value = self._child(key)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if value is None:
            return None
        if isinstance(value, bool) and kind in (int, float, str):
            self.refuse(key, f"must be {'text' if kind is str else 'a number'}, not true or false")
        if isinstance(value, int) and abs(value) > MAX_INT64:
            self.refuse(key, "must fit 64 bits")
        try:
            return TypeAdapter(kind, config=_LIKE_OMEGACONF).validate_python(value)
        except ValidationError as error:
            self.refuse(key, describe(error))

    def leave(self, key: object, reason: str) -> None:
        self._used.discard(key)
        self._reasons[key] = reason

    def section(self, key: str) -> "Section":
        if key not in self._children:
            with _explaining(self.field(key)):
                self._children[key] = [_section(self._child(key), self.field(key))]
        return self._children[key][0]

    def sections(self, key: str) -> list["Section"]:
        with _explaining(self.field(key)):
            items = self._child(key)
            if not isinstance(items, ListConfig | None):
                self.refuse(key, "must be a list")
            self._children[key] = [
                _section(item, f"{self.field(key)}[{index}]") for index, item in enumerate(items or ())
            ]
        return self._children[key]

    def left_out(self) -> Iterator[tuple[str, str | None]]:
        """Each unused setting's path, with the reason if one was given."""
        for key, value in self.written().items():
            if key in self._children:
                for child in self._children[key]:
                    yield from child.left_out()
            elif key not in self._used and value is not None:
                yield self.field(key), self._reasons.get(key)

    def _child(self, key: str) -> Any:
        # Both `get` and `in` take ??? for an absent key, and the latter hides a failed interpolation.
        return self._node[key] if key in self._node.keys() else None  # noqa: SIM118


def _section(node: object, path: str) -> Section:
    if not isinstance(node, DictConfig | None):
        raise ManifestError(f"{path}: must be a mapping")
    return Section(DictConfig({}) if node is None else node, path)


class _Overdue(BaseException):
    """Not an Exception, which OmegaConf would wrap."""


@contextmanager
def _explaining(field: str | None) -> Iterator[None]:
    """Without a field, the file is only being loaded."""

    def interrupt(*_: object) -> NoReturn:
        raise _Overdue

    # Interpolations multiply as aliases do, and OmegaConf has no limit on them.
    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, MAX_RESOLVING_SECONDS)
    try:
        yield
    except _Overdue:
        raise ManifestError(
            f"{field or 'the file'}: its interpolations take over {MAX_RESOLVING_SECONDS} s"
        ) from None
    except RecursionError:
        raise ManifestError(f"{field or 'the file'}: interpolations are nested too deeply") from None
    except OmegaConfBaseException as error:
        raise ManifestError(f"{field or error.full_key or 'the file'}: {_cause(error)}") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _cause(error: OmegaConfBaseException) -> str:
    if isinstance(error, GrammarParseError):  # Its message quotes the value.
        return r"it has a malformed ${...}; write \${ for the characters themselves"
    if isinstance(error, MissingMandatoryValue):
        return "it is ???, and needs a value"
    if unset := re.search(r"Environment variable '(.*?)' not found", str(error)):
        return f"the environment variable {unset[1]} is not set, and has no default"
    return str(error).partition("\n")[0]
