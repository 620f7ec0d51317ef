"""A real Kubernetes control plane on the controller of a `Network`: etcd, kube-apiserver and the Job controller.

    with Network() as net, Kubernetes(net) as cluster:
        cluster.kubectl("apply", "-f", "-", input=manifest)       # raises with the server's words if it refuses
        pods = cluster.pods("train")                              # as the Job controller made them, by index
        agents = cluster.start(pods, env={"PATH": ...})           # a Popen for each

There is no kubelet, so Pods stay Pending. `start` stands in for it, and for the cluster's DNS: it runs each Pod's own
command with its own environment on a node, from this machine's files rather than from the image.
"""

import base64
import json
import re
import secrets
import subprocess

from harness import eventually

from . import program

_INDEX = "batch.kubernetes.io/job-completion-index"
_ETCD = "http://127.0.0.1:2379"


class Kubernetes:
    """The cluster. `log` is the file of its daemons' messages."""

    def __init__(self, network):
        self.network = network
        self.folder = network.folder / "kubernetes"
        self.log = self.folder / "log"
        self._daemons = []

    def __enter__(self):
        names = ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl"]
        etcd, apiserver, controllers, self._kubectl = (program(name, "kubernetes") for name in names)
        self.folder.mkdir()
        self._write_credentials()
        self._daemon(etcd, "--data-dir=etcd", f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}")
        self._daemon(
            apiserver,
            f"--etcd-servers={_ETCD}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        )
        eventually(self._ready, "kube-apiserver", pause=0.5)
        self._daemon(controllers, "--kubeconfig=config", "--controllers=job", "--leader-elect=false", "--secure-port=0")
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def kubectl(self, *arguments, **options):
        """Runs kubectl and returns its output."""
        result = self._call(*arguments, **options)
        if result.returncode != 0:
            raise RuntimeError(f"kubectl {' '.join(arguments)}: {result.stderr}")
        return result.stdout

    def get(self, *arguments):
        """`kubectl get`, decoded."""
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def pods(self, job):
        """Waits for all the Pods of an Indexed Job, and returns them in the order of their indexes."""
        count = self.get("job", job)["spec"]["completions"]

        def all_of_them():
            pods = self.get("pods", f"--selector=job-name={job}")["items"]
            return len(pods) == count and pods

        pods = eventually(all_of_them, f"the Pods of {job}", pause=0.2)
        return sorted(pods, key=lambda pod: int(pod["metadata"]["annotations"][_INDEX]))

    def container(self, pod):
        """The command and the environment that a kubelet would give the Pod's first container."""
        container = pod["spec"]["containers"][0]
        env = {}
        for variable in container.get("env", []):
            source = variable.get("valueFrom")
            env[variable["name"]] = self._look_up(pod, source) if source else _expand(variable.get("value", ""), env)
        command = [_expand(word, env) for word in container["command"] + container.get("args", [])]
        return command, {"HOSTNAME": pod["spec"]["hostname"], **env}

    def start(self, pods, env, **options):
        """Starts up to three Pods, one on each node, with `env` as their image's environment.

        As in a cluster, HOSTNAME.SUBDOMAIN resolves only if a headless Service of that name selects the Pod and
        publishes it before it is ready.
        """
        placed = list(zip(self.network.nodes[: len(pods)], pods, strict=True))
        names = "".join(f"{self.network.ipv4(node)} {' '.join(self._names(pod))}\n" for node, pod in placed)
        for node, pod in placed:
            own = f"{self.network.ipv4(node)} {pod['spec']['hostname']}\n"
            self.network.hosts_file(node).write_text(f"127.0.0.1 localhost\n{own}{names}")
        processes = []
        for node, pod in placed:
            command, own = self.container(pod)
            rename = ["/bin/sh", "-c", 'echo "$HOSTNAME" > /proc/sys/kernel/hostname && exec "$@"', "sh"]
            command = [program("unshare"), "--uts", *rename, *command]
            processes.append(self.network.start(node, command, env={**env, **own}, **options))
        return processes

    def _names(self, pod):
        subdomain, labels = pod["spec"].get("subdomain"), pod["metadata"]["labels"]
        for service in self.get("services")["items"]:
            spec = service["spec"]
            if (
                service["metadata"]["name"] == subdomain
                and spec["clusterIP"] == "None"
                and spec.get("publishNotReadyAddresses")
                and spec["selector"].items() <= labels.items()
            ):
                name = f"{pod['spec']['hostname']}.{subdomain}"
                return [f"{name}.default.svc.cluster.local", name]
        return []

    def _look_up(self, pod, source):
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(self.get("secret", secret["name"])["data"][secret["key"]]).decode()
        field, key = re.fullmatch(r"metadata\.(\w+)(?:\['(.+)'\])?", source["fieldRef"]["fieldPath"]).groups()
        return pod["metadata"][field][key] if key else pod["metadata"][field]

    def _write_credentials(self):
        token = secrets.token_hex()
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        key = [program("openssl"), "genrsa", "-out", self.folder / "accounts.key", "2048"]
        subprocess.run(key, check=True, capture_output=True, timeout=60)
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": "certs/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self.folder / "config").write_text(json.dumps(config))

    def _call(self, *arguments, **options):
        command = [self._kubectl, f"--kubeconfig={self.folder}/config", f"--cache-dir={self.folder}/cache", *arguments]
        return self.network.run(self.network.controller, command, **options)

    def _daemon(self, *command):
        with self.log.open("a") as log:
            options = {"cwd": self.folder, "stdout": log, "stderr": log}
            self._daemons.append(self.network.start(self.network.controller, command, **options))

    def _ready(self):
        if any(daemon.poll() is not None for daemon in self._daemons):
            raise RuntimeError(f"a daemon of Kubernetes ended:\n{self.log.read_text()[-4000:]}")
        # The default namespace appears a moment after the server calls itself ready.
        paths = ["/readyz", "/api/v1/namespaces/default"]
        return all(self._call("get", "--raw", path).returncode == 0 for path in paths)


def _expand(text, env):
    """Kubernetes' expansion: $(NAME) is a variable if there is one, and $$ is $."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[0] == "$$" else env.get(match[1], match[0]), text)
