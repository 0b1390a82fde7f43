"""The command lines of etcd, the API server, the scheduler and the controller manager."""

from pathlib import Path

from enginefleet.local.credentials import Credentials
from enginefleet.local.home import Home
from enginefleet.local.network import Network

Command = list[str | Path]

# Endpoints cannot hold loopback addresses, so the node routes Services itself. It also sends no heartbeats.
_CONTROLLERS = "*,-endpoints-controller,-endpointslice-controller,-node-lifecycle-controller"


def etcd(home: Home, keys: Credentials, url: str, peer_url: str) -> Command:
    files = {"cert-file": keys.certificate, "key-file": keys.key, "trusted-ca-file": keys.authority}
    return [
        home.programs / "etcd",
        f"--data-dir={home.state / 'etcd'}",
        "--logger=zap",
        "--unsafe-no-fsync",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        *(f"--{side}{flag}={path}" for side in ("", "peer-") for flag, path in files.items()),
        "--client-cert-auth",
        "--peer-client-cert-auth",
    ]


def api_server(home: Home, keys: Credentials, network: Network, port: int, etcd_url: str) -> Command:
    return [
        home.programs / "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        f"--etcd-cafile={keys.authority}",
        f"--etcd-certfile={keys.certificate}",
        f"--etcd-keyfile={keys.key}",
        f"--bind-address={network.host}",
        f"--advertise-address={network.host}",
        f"--secure-port={port}",
        f"--tls-cert-file={keys.certificate}",
        f"--tls-private-key-file={keys.key}",
        f"--client-ca-file={keys.authority}",
        "--authorization-mode=RBAC",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=TaintNodesByCondition",
        f"--service-cluster-ip-range={network.services}",
        f"--service-account-key-file={keys.token_key}",
        f"--service-account-signing-key-file={keys.token_key}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--kubelet-certificate-authority={keys.authority}",
        f"--kubelet-client-certificate={keys.certificate}",
        f"--kubelet-client-key={keys.key}",
        "--kubelet-preferred-address-types=InternalIP",
    ]


def scheduler(home: Home) -> Command:
    return [home.programs / "kube-scheduler", *_as_only_instance(home)]


def controller_manager(home: Home, keys: Credentials) -> Command:
    return [
        home.programs / "kube-controller-manager",
        *_as_only_instance(home),
        f"--controllers={_CONTROLLERS}",
        f"--service-account-private-key-file={keys.token_key}",
        f"--root-ca-file={keys.authority}",
        f"--flex-volume-plugin-dir={home.state / 'flex'}",
    ]


def _as_only_instance(home: Home) -> list[str]:
    return [f"--kubeconfig={home.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
