"""`muster doctor`: alone, by hand, under Slurm and over ssh. internal/doctor tests its judgement of other facts."""

import json
import os
import platform
import socket
import sys
from pathlib import Path

import pytest

import beds
from beds.network import Network
from beds.slurm import Slurm
from beds.sshd import Sshd
from gangs import agent

PATIENT = ["--start-timeout", 120]


@pytest.fixture(scope="module")
def net():
    with Network() as net:
        yield net


def findings(report, level="problem"):
    return {(f["check"], *f["hosts"]): f for f in report["findings"] if f["level"] == level}


def with_torch(folder, version, cuda=None, init="pass"):
    """Variables for the tests' Python, with a stand-in for torch that has a version.py of the real one's form."""
    package = Path(folder, "torch").absolute()
    package.mkdir(parents=True)
    (package / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = None\n")
    (package / "__init__.py").write_text(f"class cuda:\n    def init():\n        {init}\n")
    return {"PYTHONPATH": package.parent, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def test_one_machine(muster):
    python = beds.python("torch")
    versions = "import platform, torch; print(platform.python_version(), torch.__version__)"
    env = {"PATH": f"{Path(python).parent}:{os.environ['PATH']}"}
    report = json.loads(muster.run("doctor", "--json", "-n", 3, env=env, under=["prlimit", "--memlock=65536"]).stdout)
    [machine] = report["machines"]
    assert (report["ok"], report["links"], machine["host"], machine["ranks"]) == (True, [], socket.gethostname(), 3)
    assert [machine["python"], machine["torch"]] == muster.spawn(python, "-c", versions).wait().stdout.split()
    assert (machine["locked_memory_bytes"], machine["state_folder"]) == (65536, os.environ["MUSTER_DIR"])
    assert 0 < machine["memory_bytes"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    job = muster.run("doctor", env={"MUSTER_WARM": 1})
    assert (job.stdout.splitlines()[-1], job.stderr) == ("ok: 1 machine can run a job", "")


def test_too_few_open_files_are_a_problem_only_where_a_job_fails(muster):
    limited = ["prlimit", "--nofile=100"]
    job = muster.run("doctor", "-n", 40, under=limited, status=1)
    assert "ulimit -Hn is 100" in job.stdout and "remedy: raise the hard limit" in job.stdout and job.stderr == ""
    assert muster.run("run", "-n", 40, "muster", "barrier", under=limited, status=None).returncode != 0
    muster.run("doctor", "-n", 8, under=limited)
    muster.run("run", "-n", 8, "muster", "barrier", under=limited)


def test_a_containers_small_shared_memory_fails_only_ranks_with_gpus(muster):
    mount = 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"'
    container = [beds.unshare(), "--mount", "sh", "-c", mount, "sh"]
    report = json.loads(muster.run("doctor", "--json", "-n", 2, under=container).stdout)
    assert "--shm-size" in findings(report, "warning")["shared_memory", socket.gethostname()]["remedy"]
    job = muster.run("doctor", "--per-node", "gpu", under=container, env={"CUDA_VISIBLE_DEVICES": "0,1"}, status=1)
    assert "/dev/shm has 64 MiB free, too little for NCCL" in job.stdout


def test_as_a_check_it_examines_one_machine_and_its_problem_is_the_verdict(muster, net):
    too_old = "raise RuntimeError('The NVIDIA driver on your system is too old')"
    envs = [with_torch(name, "2.14.0", "13.0", init) for name, init in (("good", "pass"), ("bad", too_old))]
    flags = ["--check", "muster doctor --per-node gpu", "--log-dir", "logs", "true"]
    jobs = [agent(muster, net, i, "run", *flags, env=env | {"CUDA_VISIBLE_DEVICES": 0}) for i, env in enumerate(envs)]
    for job in jobs:
        said = job.wait(125).said
        assert said[0].startswith("node 1 (n2) failed its check")
        assert said[-2].startswith("problem on n2: torch cannot use the GPUs: RuntimeError: The NVIDIA driver")
        assert said[-1].startswith("  remedy: install a torch")
    assert "machines       n2 (127.0.0.1)\n" in next(Path("logs").rglob("check-n2.log")).read_text()


def test_by_hand_it_names_the_machine_that_differs(muster, net):
    envs = [with_torch(str(i), version) for i, version in enumerate(["2.14.0", "2.10.0", "2.14.0"])]
    envs[2]["MUSTER_DIR"] = net.unshared / "state"
    flags = ["--json", *PATIENT, "--spares", 1, "-n", 4]
    jobs = [agent(muster, net, i, "doctor", *flags, nodes=3, env=envs[i] | {"MUSTER_SECRET": "s"}) for i in range(3)]
    assert [bool(job.wait(1).stdout) for job in jobs] == [True, False, False] and not any(job.said for job in jobs)
    report = json.loads(jobs[0].stdout)
    assert [(m["host"], m["address"], m["ranks"], m["python"]) for m in report["machines"]] == [
        (node, net.ipv4(node), 2, platform.python_version()) for node in net.nodes
    ]
    assert [(link["from"], link["to"]) for link in report["links"]] == [("n1", "n2"), ("n2", "n3"), ("n3", "n1")]
    assert all(link["latency_seconds"] > 0 < link["bytes_per_second"] for link in report["links"])
    assert {key: f["what"] for key, f in findings(report).items()} == {
        ("torch", "n2"): "torch is 2.10.0, but 2.14.0 on n1, n3"
    }
    assert ("state_folder", "n3") in findings(report, "warning")


def test_a_firewall_that_lets_only_the_agents_through(muster):
    with Network() as net:
        rules = "table ip f { chain in { type filter hook input priority 0; iif eth0 tcp dport != 7000 drop; }; }"
        assert net.run("n1", [beds.program("nft"), rules]).returncode == 0
        jobs = [agent(muster, net, i, "doctor", "--json", *PATIENT, nodes=3) for i in range(3)]
        report = json.loads(jobs[0].wait(1).stdout)
        for job in jobs:
            job.wait(1)
    assert [(link["from"], link["to"]) for link in report["links"]] == [("n2", "n3")]
    problems = findings(report)
    assert set(problems) == {("network", "n1"), ("network", "n3"), ("network", "n2", "n3")}
    assert f"cannot connect to those on n2 ({net.ipv4('n2')})" in problems["network", "n1"]["what"]
    assert "torch's store" in problems["network", "n2", "n3"]["what"]


def test_under_slurm_with_and_without_a_shared_state_folder(muster, net):
    with Slurm(net) as slurm:

        def srun(*args, **env):
            return muster.spawn(*net.enter("ctl"), "srun", *args, env={"SLURM_CONF": slurm.conf, **env})

        shown = srun("-N2", "--ntasks-per-node=2", "muster", "doctor", *PATIENT).wait().stdout
        assert "state, shared\nranks          2\n" in shown and shown.endswith("ok: 2 machines can run a job\n")

        apart = {"MUSTER_DIR": net.unshared / "apart"}  # as in a container of pyxis
        shown = srun("-N2", "muster", "doctor", "--start-timeout", 2, **apart).wait(124).stdout
        assert shown.startswith("problem: the agents did not meet: gave up after 2s: node 1 of 2 has not joined\n")
        assert shown.count("problem") == 1
        assert "--container-mount-home), or else one MUSTER_SECRET\n" in shown
        shown = srun("-N2", "muster", "doctor", *PATIENT, **apart, MUSTER_SECRET="s").wait().stdout
        assert "apart, separate\n" in shown


@pytest.mark.parametrize(
    ("bed", "flags"),
    [("torch", []), ("openmpi5", ["--allow-run-as-root", "--oversubscribe"])],
    ids=["mpich", "openmpi"],
)
def test_under_mpirun(muster, bed, flags):
    mpirun = beds.program("mpirun", bed), *flags, "-n", 2
    report = json.loads(muster.run("doctor", "--json", *PATIENT, under=mpirun).stdout)
    assert report["ok"] and [(machine["agents"], machine["ranks"]) for machine in report["machines"]] == [(2, 2)]


def test_over_ssh(muster, net):
    with Sshd(net) as sshd:

        def doctor(hosts, status):
            flags = ["--json", "--hosts", hosts, "--ssh", sshd.script, *PATIENT]
            return json.loads(muster.run("doctor", *flags, under=net.enter("ctl"), status=status).stdout)

        report = doctor("n1:3,n2:1", 0)
        assert [(m["host"], m["ranks"]) for m in report["machines"]] == [("n1", 3), ("n2", 1)]
        assert len(report["links"]) == 1
        report = doctor("n1,ctl.invalid", 125)
        assert not report["ok"] and "cannot start an agent on ctl.invalid" in findings(report)["job",]["what"]


def test_bad_flags_are_errors_of_usage(muster):
    for flags in ["--per-node", "many"], ["--nodes", 2], ["train.py"]:
        job = muster.run("doctor", "--json", *flags, status=2)
        assert job.stdout == "" and len(job.said) == 1


def test_its_pods_get_time_to_start(muster):
    objects = muster.run("manifest", "--image", "i", "--", "doctor", "--nodes", 2, "--per-node", "gpu").stdout
    assert '"doctor"' in objects and "--leader=doctor-0.doctor:" in objects and "--start-timeout=10m" in objects
