"""`muster manifest` against a real API server and Job controller, and the variables of Kubernetes' operators."""

import json
import os
import subprocess

import pytest

from beds.kubernetes import Kubernetes
from beds.mpi import OPEN_MPI_5
from beds.network import Network
from gangs import MPI_SUM, PLACE, finish, places, sums
from harness import eventually


@pytest.fixture
def net():
    with Network() as net:
        yield net


def fail(cluster, pod, status):
    state = {"name": "muster", "state": {"terminated": {"exitCode": status}}}
    patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": [state]}})
    cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", patch)


def test_the_pods_of_a_manifest_form_a_job(muster, net):
    rank = 'muster barrier; echo $RANK $WORLD_SIZE $(hostname) "[$MUSTER_SECRET]" "$0"'
    command = ["run", "--name", "train", "--grace", 40, "-n", 6, "sh", "-c", rank, "$(HOSTNAME) $$"]
    manifest = muster.run("manifest", "--image", "trainer:1", "--gpus", 2, "--", *command).stdout
    with Kubernetes(net) as cluster:
        cluster.kubectl("apply", "--validate=strict", "-f", "-", input=manifest)
        pods = cluster.pods("train")
        assert [pod["spec"]["terminationGracePeriodSeconds"] for pod in pods] == [45] * 3
        env = os.environ | {"MUSTER_DIR": str(net.unshared / "state")}
        agents = cluster.start(pods, env=env, stdout=subprocess.PIPE, text=True)
        # The first Pod to fail must not have the others deleted, with their logs, nor be made again.
        for failed, pod in enumerate(pods, 1):
            fail(cluster, pod, 7)
            eventually(lambda n=failed: cluster.get("job", "train")["status"].get("failed", 0) >= n, pause=0.3)
            assert [pod["metadata"].get("deletionTimestamp") for pod in cluster.get("pods")["items"]] == [None] * 3
        eventually(lambda: "Failed" in [c["type"] for c in cluster.get("job", "train")["status"].get("conditions", [])])
    lines = sorted(line for agent in agents for line in agent.communicate(timeout=100)[0].splitlines())
    assert lines == [f"{rank} 6 train-{rank // 2} [] $(HOSTNAME) $$" for rank in range(6)]
    assert [agent.returncode for agent in agents] == [0] * 3


def test_the_pods_form_an_open_mpi_world(muster, net):
    command = ["run", "--name", "sum", "-n", 4, OPEN_MPI_5.python, MPI_SUM]
    manifest = muster.run("manifest", "--image", "trainer:1", "--gpus", 2, "--", *command).stdout
    with Kubernetes(net) as cluster:
        cluster.kubectl("apply", "-f", "-", input=manifest)
        env = os.environ | OPEN_MPI_5.on_nodes | {"MUSTER_DIR": str(net.unshared / "state")}
        agents = cluster.start(cluster.pods("sum"), env=env, stdout=subprocess.PIPE, text=True)
    assert sorted(line for agent in agents for line in agent.communicate(timeout=100)[0].splitlines()) == sums(4)


def test_a_lost_pod_is_made_again_and_a_failed_job_is_not(muster, net):
    command = "run", "--name", "train", "-n", 2, "--spares", 1, "--max-restarts", 2, "true"
    manifest = muster.run("manifest", "--image", "trainer:1", "--", *command).stdout
    with Kubernetes(net) as cluster:

        def conditions():
            return [condition["reason"] for condition in cluster.get("job", "train")["status"].get("conditions", [])]

        cluster.kubectl("apply", "--validate=strict", "-f", "-", input=manifest)
        first, second, _ = cluster.pods("train")
        fail(cluster, second, 137)
        eventually(lambda: len(cluster.get("pods")["items"]) == 4, "another Pod", pause=0.5)
        assert conditions() == []
        fail(cluster, first, 7)
        eventually(lambda: "PodFailurePolicy" in conditions(), "the Job's failure", pause=0.5)


def kubeflow(index):
    address = {"PET_MASTER_ADDR": "n1", "PET_MASTER_PORT": 29500}
    return [], {"PET_NODE_RANK": index, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, **address}


def leader_worker_set(index):
    return ["--per-node", 2], {"LWS_WORKER_INDEX": index, "LWS_GROUP_SIZE": 2, "LWS_LEADER_ADDRESS": "n1"}


def indexed_job(index):
    return ["--nodes", 2, "--per-node", 2], {"JOB_COMPLETION_INDEX": index, "HOSTNAME": f"train-{index}"}


def job_set(index):
    flags = ["--nodes", 2, "--leader", "set-workers-0-0.set:29650", "--per-node", 2]
    return flags, {"JOB_COMPLETION_INDEX": index, "HOSTNAME": f"set-workers-0-{index}"}


@pytest.mark.parametrize("operator", [kubeflow, leader_worker_set, indexed_job, job_set])
def test_an_operators_variables(muster, net, operator):
    with net.hosts_file("n2").open("a") as names:
        names.write(f"{net.ipv4('n1')} train-0.train set-workers-0-0.set\n")
    running = []
    for index, node in enumerate(["n1", "n2"]):
        flags, env = operator(index)
        env |= {"MUSTER_DIR": net.unshared / "state", "MUSTER_SECRET": "ours"}
        running.append(muster.start("run", *flags, *PLACE, under=net.enter(node), env=env))
    assert finish(running) == places(2, 2)
