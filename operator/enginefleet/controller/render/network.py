"""Who may connect to a fleet's engines and its store."""

from enginefleet.api import names
from enginefleet.api.base import Json


def network_policy(stem: str) -> Json:
    """The gateway has none. Its one port asks for a token, and a policy would undo a namespace's own."""

    def pods(label: str, value: str = stem) -> Json:
        return {"podSelector": {"matchLabels": {label: value}}}

    anywhere: Json = {"namespaceSelector": {}}
    callers = [
        pods(names.AGENT_LABEL),
        pods(names.GATEWAY_LABEL),
        anywhere | pods(names.OPERATOR_LABEL, "true"),
        *(anywhere | pods("app.kubernetes.io/name", name) for name in ("prometheus", "prometheus-agent")),
    ]
    return pods(names.AGENT_LABEL) | {
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": callers, "ports": [{"port": names.AGENT_PORT}]},
            # Ranks choose their own ports, ask for no token, and unpickle what comes.
            {"from": [pods(names.FLEET_LABEL), pods(names.TRAINER_LABEL)]},
        ],
    }
