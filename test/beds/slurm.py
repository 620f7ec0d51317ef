"""A real Slurm on a `Network`: slurmctld on the controller, and a slurmd with 8 CPUs on each of the three nodes.

    with Network() as net, Slurm(net) as slurm:
        slurm.run(["srun", "-N3", "hostname"]).stdout
        slurm.run(["sbatch", "--wait", "-N2", "-o", log, "--wrap", "srun hostname"])
        job = slurm.start(["srun", "--mpi=pmi2", "-n4", ...], stdout=subprocess.PIPE)

Clients run on the controller. Slurm counts the CPUs but does not confine tasks to them, and it takes minutes to
notice a dead node: use a new network after killing one. It is ready in about two seconds. A job in the
partition `urgent` pre-empts the others, which are requeued after `grace_time` seconds.
"""

import os
import subprocess

from harness import eventually

from . import program

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/munge
# With cred/munge, the threads of slurmd 22.05 share one context, and two launches at once can corrupt its heap.
CredType=cred/none
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName={nodes} CPUs=8
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime={grace_time}
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""


class Slurm:
    """The cluster. `log` is the file of its daemons' messages; `conf` is what clients need as SLURM_CONF."""

    def __init__(self, network, grace_time=0):
        self.grace_time = grace_time
        self.network = network
        self.folder = network.folder / "slurm"
        self.conf = self.folder / "slurm.conf"
        self.log = self.folder / "log"
        self._daemons = []

    def __enter__(self):
        clients = ["srun", "sbatch", "salloc", "scancel", "scontrol", "sinfo", "squeue"]
        munged, slurmctld, slurmd, *_ = map(program, ["munged", "slurmctld", "slurmd", "slurmstepd", *clients])
        network, folder = self.network, self.folder
        (folder / "state").mkdir(parents=True)
        self.conf.write_text(
            _CONFIGURATION.format(
                controller=network.controller, nodes=",".join(network.nodes), folder=folder, grace_time=self.grace_time
            )
        )
        # The machines have no cgroup file system, which slurmd's detection takes for a fatal error.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        # --force, since munged objects to a socket that other users cannot reach.
        self._daemon(network.controller, [munged, "--foreground", "--force", *options])
        self._wait((folder / "munge.sock").exists, "munged")
        self._daemon(network.controller, [slurmctld, "-D", "-c"])
        for node in network.nodes:
            (folder / f"spool-{node}").mkdir()
            self._daemon(node, [slurmd, "-D", "-N", node])
        states = ["sinfo", "--noheader", "--Node", "--partition=all", "--format=%T"]
        self._wait(lambda: self.run(states).stdout.split() == ["idle"] * len(network.nodes), "idle nodes")
        return self

    def __exit__(self, *_):
        # Not politely, as a test may have left a node frozen or cut off. The network ends the jobs' processes.
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def run(self, command, *, env=None, **options):
        """`Network.run` for a client."""
        return self.network.run(self.network.controller, command, env=self._environment(env), **options)

    def start(self, command, *, env=None, **options):
        """`Network.start` for a client."""
        return self.network.start(self.network.controller, command, env=self._environment(env), **options)

    def check_daemons(self):
        """Raises with the end of the log if a daemon has ended."""
        if any(daemon.poll() is not None for daemon in self._daemons):
            raise RuntimeError(f"a daemon of Slurm ended:\n{self.log.read_text()[-4000:]}")

    def _environment(self, env):
        # The tests may themselves run in some cluster's job.
        outer = {key: value for key, value in os.environ.items() if not key.startswith("SLURM")}
        return {**(outer if env is None else env), "SLURM_CONF": str(self.conf)}

    def _daemon(self, machine, command):
        with self.log.open("a") as log:
            options = {"env": self._environment(None), "cwd": self.folder, "stdout": log, "stderr": subprocess.STDOUT}
            self._daemons.append(self.network.start(machine, command, **options))

    def _wait(self, condition, what):
        eventually(lambda: any(daemon.poll() is not None for daemon in self._daemons) or condition(), what)
        self.check_daemons()
