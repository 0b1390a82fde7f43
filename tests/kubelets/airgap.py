"""A site with no route out: a control plane, DNS, a private registry, and two nodes with real kubelets."""

import asyncio
import fcntl
import json
import resource
import secrets
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from enginefleet.local import control_plane
from enginefleet.local.credentials import Credentials
from enginefleet.local.downloads import install_control_plane, install_from_conda_forge
from enginefleet.local.home import Home
from tests.kubelets import debian
from tests.support.cluster import Cluster, RefusedError, eventually

HERE = Path(__file__).parent
NODES = ("node-1", "node-2")
HOST = "10.200.0.1"
REGISTRY = f"{HOST}:5000"

_TOOLS = (
    "buildah",
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "docker-registry",
    "iproute2",
    "nftables",
    "runc",
)
# The local cluster's node does without what these turn off.
_ONLY_LOCAL = ("--endpoint-reconciler-type", "--disable-admission-plugins", "--controllers")


class Site:
    def __init__(self, home, pid):
        self.home = home
        self.cache = home.cache / "kubelets"
        self.pause = self.cache / "bases" / "pause.tar"
        self.keys = Credentials(home.state, f"https://{HOST}:6443")
        variables = {
            "PATH": f"/usr/sbin:/usr/bin:{home.programs}",
            "HOME": home.state,
            "TMPDIR": home.state,
            "BUILDAH_ISOLATION": "chroot",
            "STORAGE_DRIVER": "overlay",
        }
        self.launcher = ["nsenter", f"--target={pid}", "--mount", "--net", "--ipc", "--pid", "env", "-i"]
        self.launcher += [f"{name}={value}" for name, value in variables.items()]
        self.run = self.cluster("default").run
        self.password = secrets.token_hex()
        """Of the registry's user, `team`."""
        self._processes = []

    @classmethod
    @contextmanager
    def enclosed(cls):
        cache = Home.default().cache
        tools = debian.unpack(cache / "kubelets" / "tools", _TOOLS, whole=False)
        (storage := cache / "kubelets" / "storage").mkdir(exist_ok=True)
        with storage.with_suffix(".lock").open("w") as lock:
            fcntl.flock(
                lock, fcntl.LOCK_EX
            )  # buildah's own locks are in /run, which each site has to itself.
            home = Home(Path(tempfile.mkdtemp(prefix="enginefleet-site-")), cache)
            command = ["bash", HERE / "enclosure.sh", home.state, tools, storage]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(command, start_new_session=True, **pipes) as enclosure:
                assert enclosure.stdout.readline() == b"ready\n"
                site = cls(home, psutil.Process(enclosure.pid).children()[0].children()[0].pid)
                yield site
            for process in site._processes:
                process.wait()
            assert enclosure.returncode == 0, "the site was not removed whole"

    def cluster(self, namespace):
        return Cluster(self.home, namespace, self.launcher)

    def start_registry(self):
        state, password = self.home.state, self.password
        hashed = self.run("perl", "-e", "print crypt($ARGV[0], $ARGV[1])", password, "$2b$04$" + "." * 22)
        (state / "htpasswd").write_text(f"team:{hashed}\n")
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(state / "registry")}},
            "http": {"addr": REGISTRY},
            "auth": {"htpasswd": {"realm": "site", "path": str(state / "htpasswd")}},
        }
        (state / "registry.yaml").write_text(json.dumps(settings))
        self._start("registry", "docker-registry", "serve", state / "registry.yaml")
        login = "buildah", "login", "--tls-verify=false", "--username=team", "--password-stdin", REGISTRY
        _until_it_works(lambda: self.run(*login, stdin=password))

    def start_kubernetes(self):
        home, keys, cluster = self.home, self.keys, self.cluster("default")
        asyncio.run(install_control_plane(home))
        asyncio.run(install_from_conda_forge(home, home.cache / "coredns", ["coredns=1.8.4"]))
        keys.create(HOST, f"{HOST}1", f"{HOST}2", "10.96.0.1")
        keys.write_kubeconfig(home.kubeconfig)
        etcd, network = f"https://{HOST}:2379", SimpleNamespace(host=HOST, services="10.96.0.0/16")
        self._start("etcd", *control_plane.etcd(home, keys, etcd, f"https://{HOST}:2380"))
        self._start("kube-apiserver", *control_plane.api_server(home, keys, network, 6443, etcd))
        _until_it_works(lambda: cluster.kubectl("get", "--raw", "/readyz"))
        self._start("kube-scheduler", *control_plane.scheduler(home))
        self._start("kube-controller-manager", *control_plane.controller_manager(home, keys))
        (home.state / "Corefile").write_text(f"""
            cluster.local {{
                bind {HOST}
                kubernetes {{
                    kubeconfig {home.kubeconfig} enginefleet-local
                }}
            }}
        """)
        self._start("coredns", home.cache / "coredns" / "bin" / "coredns", "-conf", home.state / "Corefile")
        for number, name in enumerate(NODES, 1):
            self._configure_node(home.state / name, number)
            self._start(name, "bash", HERE / "node.sh", home.state, str(number), self.pause)
        _until_it_works(
            lambda: cluster.kubectl("wait", "--for=condition=Ready", "--timeout=5s", "node", *NODES)
        )

    def processes_of(self, pod):
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        own = (self.home.state / "cgroups").read_text().split()
        nodes = (Path(each) for each in own if "/pids/" in each)
        (members,) = (path for node in nodes for path in node.glob(f"**/{container}/cgroup.procs"))
        return [psutil.Process(int(pid)) for pid in members.read_text().split()]

    def logs(self):
        paths = sorted([*self.home.state.glob("*.log"), *self.home.state.glob("node-*/*.log")])
        return "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-1500:]}" for path in paths)

    def _start(self, name, *command):
        command = [part for part in command if not str(part).startswith(_ONLY_LOCAL)]
        with self.home.log(name).open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            # Linux shares the CPU out by session, so a build then cannot starve the API server.
            self._processes.append(
                subprocess.Popen([*self.launcher, *command], start_new_session=True, **streams)
            )

    def _configure_node(self, folder, number):
        (folder / "cni").mkdir(parents=True)
        addresses = {
            "type": "host-local",
            "subnet": f"10.244.{number}.0/24",
            "routes": [{"dst": "0.0.0.0/0"}],
        }
        bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
        (folder / "cni" / "pods.conflist").write_text(
            json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        )
        (folder / "containerd.toml").write_text(f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/pause:latest"
            restrict_oom_score_adj = true
            disable_apparmor = true
            containerd.discard_unpacked_layers = true
            cni.bin_dir = "/usr/lib/cni"
            cni.conf_dir = "{folder / "cni"}"
            registry.mirrors."{REGISTRY}".endpoint = ["http://{REGISTRY}"]
        """)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(self.keys.authority)}},
            "tlsCertFile": str(self.keys.certificate),
            "tlsPrivateKeyFile": str(self.keys.key),
            "clusterDNS": [HOST],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "failCgroupV1": False,
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "volumePluginDir": "/var/lib/volume-plugins",
            # The disk is the host's, however full that is.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        (folder / "kubelet.json").write_text(json.dumps(kubelet))


def _until_it_works(command):
    def works():
        with suppress(RefusedError):
            return [command()]

    eventually(works, 180)
