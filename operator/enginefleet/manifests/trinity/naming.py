"""Trinity's names and model paths in the forms that manifests take."""

import re
import unicodedata
from collections.abc import Collection

from enginefleet.api.names import MAX_STEM
from enginefleet.manifests.trinity.section import Section

_MAX_SUFFIX = 16


def fleet_name(text: str) -> str:
    name = _words(text) or "policy"
    return (name if name[0].isalpha() else f"run-{name}")[:MAX_STEM].rstrip("-")


def auxiliary_name(policy: str, own: str | None, index: int, taken: Collection[str]) -> str:
    suffix = _words(own or "")[:_MAX_SUFFIX].rstrip("-") or f"auxiliary-{index}"
    while (name := f"{policy[: MAX_STEM - len(suffix) - 1].rstrip('-')}-{suffix}") in taken:
        suffix = f"auxiliary-{index}"
        index += 1
    return name


def source_of(section: Section) -> str:
    path = (section.take("model_path", str) or "").strip()
    if not path:
        section.refuse("model_path", "is required")
    if path.startswith("/"):
        return f"file://{path}"
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path, re.ASCII):
        section.refuse("model_path", "must be a hub id, such as ORG/MODEL, or an absolute path")
    return f"hf://{path}"


def _words(text: str) -> str:
    bare = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return "-".join(re.findall("[a-z0-9]+", bare.lower()))
