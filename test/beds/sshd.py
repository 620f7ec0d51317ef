"""A real sshd on each node of a `Network`, and the client command that logs in to them with no prompt.

    with Network() as net, Sshd(net) as sshd:
        net.run("ctl", [*sshd.command, "n1", "hostname"])
        net.run("ctl", [muster, "run", "--hosts", "n1,n2", "--ssh", shlex.join(sshd.command), ...])
        net.run("ctl", ["mpirun.mpich", "-launcher", "ssh", "-launcher-exec", sshd.script, "-hosts", "n1,n2", ...])
        net.run("ctl", ["mpirun.openmpi", "--mca", "plm_rsh_agent", sshd.script, "--host", "n1,n2", ...])

`script` is the same command as one executable named ssh, for launchers that take only a path. Both work from any of
the machines, with a node's name or either of its addresses. A login gets the empty folder `home` as its HOME, which
the nodes share, so the user's own start-up files and state folder play no part.
"""

import os
import shlex
import subprocess

from harness import eventually

from . import program

_SERVER = """\
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitRootLogin prohibit-password
PermitUserRC no
PrintLastLog no
SetEnv HOME={folder}/home
"""

_CLIENT = """\
IdentityFile {folder}/user
IdentitiesOnly yes
IdentityAgent none
BatchMode yes
HostKeyAlias node
UserKnownHostsFile {folder}/known_hosts
# The default exchange costs a tenth of a second of CPU for each login.
KexAlgorithms curve25519-sha256
"""


class Sshd:
    """The servers. `log(node)` is what one of them has said."""

    def __init__(self, network):
        self.network = network
        self.folder = network.folder / "ssh"
        self.home = self.folder / "home"
        self.script = str(self.folder / "ssh")
        self._servers = {}

    def __enter__(self):
        sshd, ssh, keygen = map(program, ["sshd", "ssh", "ssh-keygen"])
        folder = self.folder
        self.home.mkdir(parents=True)
        for key in ("host", "user"):
            subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True, timeout=30)
        (folder / "known_hosts").write_text("node " + (folder / "host.pub").read_text())
        (folder / "sshd_config").write_text(_SERVER.format(folder=folder))
        (folder / "ssh_config").write_text(_CLIENT.format(folder=folder))
        self.command = [ssh, "-F", str(folder / "ssh_config")]
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {shlex.join(self.command)} "$@"\n')
        os.chmod(self.script, 0o755)

        # sshd insists on /run/sshd, which a machine without a running one may lack.
        serve = ["/bin/sh", "-c", 'mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && exec "$@"', "sh"]
        for node in self.network.nodes:
            with (folder / f"{node}.log").open("w") as log:
                command = [*serve, sshd, "-D", "-e", "-f", folder / "sshd_config"]
                self._servers[node] = self.network.start(node, command, stdout=log, stderr=log)
        eventually(lambda: all(map(self._listening, self._servers)), "sshd to listen")
        return self

    def __exit__(self, *_):
        for server in self._servers.values():
            server.kill()
            server.wait()

    def log(self, node):
        return (self.folder / f"{node}.log").read_text()

    def _listening(self, node):
        if self._servers[node].poll() is not None:
            raise RuntimeError(f"sshd ended on {node}:\n{self.log(node)}")
        return self.log(node).count("Server listening on") == 2  # IPv4 and IPv6
