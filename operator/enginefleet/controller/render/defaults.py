"""What our container gets unless the user's pod template says otherwise: no privileges, and its image."""

from enginefleet.api.base import Json
from enginefleet.api.fleet import Images

USER = 65532
_HOME = "/home/enginefleet"


def with_defaults(
    pod: Json,
    images: Images,
    *,
    engine: bool = False,
    as_root: bool = False,
    capabilities: tuple[str, ...] = (),
    writes_claim: bool = False,
) -> Json:
    """On the container and not the pod, where they would also bind the user's own containers."""
    spec = dict(pod["spec"])
    container, shared = dict(spec["containers"][0]), _object(spec.get("securityContext"))
    chosen = shared | _object(container.get("securityContext"))
    as_root = as_root or chosen.get("runAsNonRoot") is False
    user = chosen.get("runAsUser", 0 if as_root else USER)
    if engine and user == 0:  # Or root could not read a trainer's files, or write another user's cache.
        capabilities = (*capabilities, "DAC_OVERRIDE")
    context: Json = {
        "runAsUser": user,
        "runAsGroup": user,
        "runAsNonRoot": user != 0,
        "allowPrivilegeEscalation": bool(chosen.get("privileged")),
        "capabilities": {"drop": ["ALL"]} | ({"add": list(capabilities)} if capabilities else {}),
        "seccompProfile": {"type": "RuntimeDefault"},
        "readOnlyRootFilesystem": not engine,  # Engines compile kernels into their own packages.
    }
    container["securityContext"] = {
        key: value for key, value in context.items() if key not in shared and value is not None
    } | _object(container.get("securityContext"))
    if user and writes_claim:
        spec["securityContext"] = {"fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"} | shared
    if user != 0 or not engine:
        # Without USER, torch looks the uid up in /etc/passwd, and fails.
        variables = {"HOME": _HOME, "USER": "enginefleet"} | ({} if engine else {"TMPDIR": _HOME})
        container["env"] = _added(container["env"], [{"name": k, "value": v} for k, v in variables.items()])
        home = {"name": "enginefleet-home"}
        container["volumeMounts"] = _added(container["volumeMounts"], [home | {"mountPath": _HOME}])
        spec["volumes"] = _added(spec["volumes"], [{**home, "emptyDir": {}}])
    if images.pull_policy:
        container.setdefault("imagePullPolicy", images.pull_policy)
    if images.pull_secrets and isinstance(own := spec.get("imagePullSecrets", []), list):
        spec["imagePullSecrets"] = _added(own, [{"name": name} for name in images.pull_secrets])
    return pod | {"spec": spec | {"containers": [container, *spec["containers"][1:]]}}


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _added(present: list[Json], more: list[Json]) -> list[Json]:
    taken = [_object(each).get("name") for each in present]
    return present + [each for each in more if each["name"] not in taken]
