"""Write crds/, the field tables and the plot in docs/, and what the chart and deploy/ take from the code."""

import json
import re
from pathlib import Path

from enginefleet.api import crd
from enginefleet.api.errors import FleetError
from tools import deployment
from tools.chart import chart

ROOT = Path(__file__).parent.parent
_NOTICE = "# Written by `make generate`. Do not edit.\n"


def generated():
    """Each file with the content that it should have."""
    for resource in crd.RESOURCES:
        text, schema = crd.manifest(resource), crd.schema(resource)["properties"]
        yield ROOT / "crds" / f"{resource.plural}.yaml", _NOTICE + text
        tables = {
            "spec": _table(["Field", "Type", "Default", "Meaning"], _fields(schema["spec"], depth=3)),
            "status": _table(
                ["Field", "Type", "Meaning"],
                [(name, kind, meaning) for name, kind, _, meaning in _fields(schema["status"], depth=2)],
            ),
        }
        yield _with_tables(ROOT / "docs" / f"{resource.__name__.lower()}.md", tables)
    errors = [(f"`{kind.code()}`", str(kind.status), kind.__doc__) for kind in FleetError.__subclasses__()]
    yield _with_tables(ROOT / "docs" / "failures.md", {"errors": _table(["Code", "HTTP", "Meaning"], errors)})
    yield ROOT / "docs" / "performance.svg", chart((ROOT / "docs" / "performance.md").read_text())
    for path, text in deployment.files(ROOT):
        yield path, _NOTICE + text


def _fields(node, depth, prefix=""):
    for name, field in node["properties"].items():
        inner = field.get("items", field)
        path = prefix + name + ("[]" if "items" in field else "")
        kind = ", ".join(f"`{value}`" for value in field.get("enum", ())) or field["type"]
        default = field.get("default", {})
        shown = "required" if name in node.get("required", ()) else ""
        if not isinstance(default, dict):
            shown = f"`{default if isinstance(default, str) else json.dumps(default)}`"
        yield f"`{path}`", kind, shown, field["description"]
        if "properties" in inner and depth > 1 and name != "conditions":
            yield from _fields(inner, depth - 1, f"{path}.")


def _table(heads, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows))


def _with_tables(page, tables):
    def fill(match):
        return f"{match[1]}{tables[match[2]]}{match[3]}"

    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return page, re.sub(pattern, fill, page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for path, content in generated():
        path.write_text(content)
