"""Adding a user's pod template to a pod of ours. Whatever would change a value of ours is refused by name."""

from enginefleet.api.base import GROUP, Json
from enginefleet.api.errors import SpecClashError
from enginefleet.api.names import DEBUG_ENV
from enginefleet.api.placement import PodTemplate
from enginefleet.api.reserved import VARIABLES

_KEYS = {"containers": "name", "volumes": "name", "env": "name", "ports": "name", "volumeMounts": "mountPath"}


def with_template(pod: Json, template: PodTemplate | None, field: str) -> Json:
    if template is None:
        return pod
    for kind, entries in template.metadata:
        if own := [key for key in entries if key.startswith(f"{GROUP}/")]:
            raise SpecClashError(f"{field}.metadata.{kind}: {own[0]} is set by enginefleet")
    if template.spec.get("hostNetwork"):
        raise SpecClashError(f"{field}.spec.hostNetwork: it would open the engine's own routes to the node")
    if template.spec.get("restartPolicy", "Always") != "Always":
        raise SpecClashError(f"{field}.spec.restartPolicy: it must be Always")
    merged = merge(pod, template.model_dump(exclude_defaults=True), field)
    ours, result = (each["spec"]["containers"][0] for each in (pod, merged))
    container = f"{field}.spec.containers[{ours['name']}]"
    if "args" in result:
        raise SpecClashError(f"{container}.args: an engine's arguments belong in spec.engine.args")
    check_variables(result["env"][len(ours["env"]) :], f"{container}.env")
    return merged


def check_variables(variables: list[Json], field: str) -> None:
    for variable in variables:
        name = str(variable.get("name")) if isinstance(variable, dict) else ""
        if name.startswith(VARIABLES) and name != DEBUG_ENV:
            raise SpecClashError(f"{field}: {name} is set by enginefleet")


def merge(ours: Json, theirs: Json, path: str) -> Json:
    merged = dict(ours)
    for key, value in theirs.items():
        own, here = ours.get(key), f"{path}.{key}"
        if own is None or own == value:
            merged[key] = value
        elif isinstance(own, dict) and isinstance(value, dict):
            merged[key] = merge(own, value, here)
        elif isinstance(own, list) and isinstance(value, list) and key != "command":
            merged[key] = _joined(own, value, key, here)
        elif isinstance(own, dict | list) and type(own) is not type(value):
            raise SpecClashError(f"{here}: it must be {'a list' if isinstance(own, list) else 'an object'}")
        else:
            raise SpecClashError(f"{here}: enginefleet sets it to {own}")
    return merged


def _joined(ours: list[Json], theirs: list[Json], name: str, path: str) -> list[Json]:
    joined, key = list(ours), _KEYS.get(name)
    places = {item[key]: place for place, item in enumerate(ours)} if key else {}
    for item in theirs:
        identity = str(item.get(key)) if key and isinstance(item, dict) else None
        if identity not in places:
            joined.append(item)
        elif name == "containers":
            joined[places[identity]] = merge(joined[places[identity]], item, f"{path}[{identity}]")
        else:
            raise SpecClashError(f"{path}: {identity} is set by enginefleet")
    return joined
