"""Running a contender in the test bed that has Ray."""

import subprocess

from figures import BEDS, ENV

PEERS = BEDS / "peers/bin"


def run_isolated(*argv) -> str:
    """Runs it in a network namespace that has only loopback, since Ray calls a public address to learn its own."""
    isolated = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c"]
    isolated += ['ip link set lo up && hostname localhost && exec "$@"', "sh", "timeout", "600"]
    env = ENV | {"PATH": f"{PEERS}:{ENV['PATH']}:/usr/sbin"}
    done = subprocess.run([*isolated, *argv], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def start_ray(ray, cpus: int) -> None:
    ray.init(num_cpus=cpus, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
