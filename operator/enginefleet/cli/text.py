"""Plain text for terminals and pipes."""

from collections.abc import Sequence


def printable(message: object) -> str:
    """One line, whatever a user's file or an engine has put into the message."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(message))


def columns(rows: Sequence[Sequence[str]], indent: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
