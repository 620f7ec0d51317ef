"""The parent's life: it preloads, and then forks a rank for each request. Package proc describes the protocol."""

from __future__ import annotations

import binascii
import fcntl
import json
import os
import socket
import sys
from importlib.machinery import PathFinder
from typing import Any

from muster_warm import process
from muster_warm.plan import Plan, is_installed
from muster_warm.preload import Cold, Preloader, renew

_FOLDER = os.path.dirname(os.path.dirname(__file__))


def serve() -> None:
    """Returns only in a rank."""
    parent = _Parent()
    try:
        parent.preload()
    except Exception as error:
        parent.say(f"cold {error}" if isinstance(error, Cold | OSError) else f"cold its parent failed: {error!r}")
        os._exit(1)
    parent.become_rank(parent.fork_on_request())


class _Parent:
    def __init__(self) -> None:
        # This also keeps the imports from the first free descriptor, which is where a rank gets its fourth file.
        self.control = socket.socket(fileno=fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 3))
        self.path: list[str] = []
        self.interpreter_args = len(sys.orig_argv) - len(sys.argv) + 1

    def _keep_output(self) -> None:
        """Send what the imports print to files, for each rank to print. Their stdin is empty."""
        for fd in 0, 1, 2:
            name = os.path.join(_FOLDER, f"output-{os.getpid()}")
            file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(name)
            os.dup2(file, fd)
            os.close(file)

    def say(self, text: str) -> None:
        self.control.sendall(f"{text}\n".encode(errors="replace"))

    def preload(self) -> None:
        with open("/proc/self/environ", "rb") as given:  # Python's start-up has made changes too, such as LC_CTYPE
            before = dict(entry.partition(b"=")[::2] for entry in given.read().split(b"\0")[:-1])
        with open(os.environ.pop("MUSTER_WARM_PARENT")) as file:
            self.settings = json.load(file)
        process.show([os.fsencode(arg) for arg in ("muster-warm", *sys.orig_argv)], _entries(os.environb))
        sys.path.remove(_FOLDER)
        del os.environb[b"PYTHONPATH"]
        if rest := before.pop(b"PYTHONPATH").partition(b":")[2]:
            os.environb[b"PYTHONPATH"] = before[b"PYTHONPATH"] = rest
        del before[b"MUSTER_WARM_PARENT"]
        self.given = before
        self._keep_output()
        self.plan = self._plan()
        for name, module in list(sys.modules.items()):
            if "." not in name and name in sys.stdlib_module_names and hasattr(module, "__file__"):
                if (spec := PathFinder.find_spec(name, self.plan.path)) and not is_installed(spec):
                    raise Cold(f"{spec.origin} hides a module of Python's that the parent uses")

        # Python adds the program's folder later. A pool's worker replaces the whole path.
        path = sys.path[:]
        sys.path[:] = self.plan.path
        self.preloader = preloader = Preloader(self.plan, self.settings["RankVariables"])
        preloader.run()
        sys.path[:] = path if self.settings["Path"] else sys.path[len(self.plan.path) - len(path) :]
        self.changes = _changes(before, process.variables(), preloader.assigned)
        self.python_changes = _changes(before, dict(os.environb), preloader.assigned)

        reasons = [f"each rank imports {module} cold, as {why} at import" for module, why in preloader.left_out.items()]
        if notes := "; ".join(filter(None, [*reasons[:3], self.plan.note])):
            self.say(notes)
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        self.output = [os.pread(fd, os.fstat(fd).st_size, 0) for fd in (1, 2)]

    def _plan(self) -> Plan:
        kind, name = self.settings["Kind"], self.settings["Program"]
        if path := self.settings["Path"]:
            plan = Plan(path)
            plan.add_modules(self.settings["Modules"])
            return plan
        first = {"-c": "", "-m": os.getcwd()}.get(kind, os.path.dirname(os.path.realpath(name)))
        first = os.path.abspath(name) if not kind and os.path.isdir(name) else first
        self.path = self.path or [first] * (not getattr(sys.flags, "safe_path", False)) + sys.path
        plan = Plan(self.path)
        plan.add_program(kind, name, self.settings["Hook"])
        return plan

    def fork_on_request(self) -> socket.socket:
        """Returns in a new process, with the socket of its request."""
        while True:
            requests = _receive_files(self.control)
            if not requests or self._is_stale():
                os._exit(0)
            pid = os.fork()
            if not pid:
                between = os.getpid()
                try:
                    if not os.fork():
                        self.between = between
                        self.control.close()
                        return socket.socket(fileno=requests[0])
                finally:
                    if os.getpid() == between:
                        os._exit(0)
            os.close(requests[0])
            os.waitpid(pid, 0)

    def _is_stale(self) -> bool:
        """Whether the user has edited the program so that it begins otherwise. The keeper then starts a new parent."""
        if self.settings["Path"]:
            return False
        plan = self._plan()
        mentions = [
            {line for line in b"\n".join(p.sources.values()).splitlines() if b"environ" in line}
            for p in (plan, self.plan)
        ]
        return plan.steps != self.plan.steps or mentions[0] != mentions[1]

    def become_rank(self, request: socket.socket) -> None:
        try:
            self._become_rank(request)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def _become_rank(self, request: socket.socket) -> None:
        with request, request.makefile("rb") as reader:
            order = json.loads(reader.readline())
            args, env = ([binascii.a2b_base64(word) for word in order[key]] for key in ("Args", "Env"))
            own = args[len(args) - self.settings["Arguments"] :]  # what is before them, a #! line may have changed
            args = [os.fsencode(arg) for arg in sys.orig_argv[: self.interpreter_args]] + own
            # The others are the parent's, as a version manager's shim has passed them on.
            env = _entries(self.given) + [
                e for e in env if os.fsdecode(e.partition(b"=")[0]) in self.preloader.rank_variables
            ]
            process.show(args, env)
            self._set_variables(env)
            sys.orig_argv[:] = map(os.fsdecode, args)
            sys.argv[1:] = map(os.fsdecode, own)
            if order["CPUs"]:
                os.sched_setaffinity(0, order["CPUs"])
            renew(self.preloader.generators)
            for folder in [folder for folder in sys.path_importer_cache if folder in self.plan.path]:
                getattr(sys.path_importer_cache[folder], "invalidate_caches", lambda: None)()
            process.await_adoption(self.between)
            if order["Detached"]:
                os.setsid()
            else:
                os.setpgid(0, 0)
            request.sendall(b"%d\n" % os.getpid())
            received = _receive_files(request)
            if not received:  # the rank was cancelled
                os._exit(0)
        files = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*received, order["ExtraFile"]) + 1) for fd in received]
        for fd in received:
            os.close(fd)
        for fd, number in zip(files, (0, 1, 2, order["ExtraFile"]), strict=False):
            os.dup2(fd, number)
            os.close(fd)
        _reopen_stdin()
        for fd, text in zip((1, 2), self.output, strict=True):
            with open(fd, "wb", closefd=False) as file:
                file.write(text)

    def _set_variables(self, env: list[bytes]) -> None:
        """The rank's own, with the changes that the imports have made."""
        os.environb.clear()
        for name in process.variables():
            os.unsetenv(name)
        for entry in env:
            name, _, own = entry.partition(b"=")
            if name:
                os.environb[name] = own
        for name, value in self.python_changes.items():
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        for name, value in self.changes.items():
            if value is None:
                os.unsetenv(name)
            elif not name.startswith(b"__KMP_REGISTERED_LIB"):
                os.putenv(name, value)


def _entries(variables: Any) -> list[bytes]:
    return [name + b"=" + value for name, value in variables.items()]


def _changes(old: dict[bytes, bytes], new: dict[bytes, bytes], but: dict[bytes, bytes]) -> dict[bytes, bytes | None]:
    return {name: new.get(name) for name in old | new if new.get(name) not in (old.get(name), but.get(name, b"\0"))}


def _receive_files(connection: socket.socket) -> list[int]:
    connection.setblocking(True)  # a package may have set a default timeout
    return socket.recv_fds(connection, 1, 4)[1]


def _reopen_stdin() -> None:
    """sys.stdin has noted that its file is a socket, and the rank's may be a terminal or a file."""
    old: Any = sys.__stdin__
    new: Any = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)
    new.buffer.raw.name = old.name
    new.reconfigure(write_through=old.write_through, line_buffering=new.isatty() and not old.write_through)
    vars(sys).update({name: new for name in ("stdin", "__stdin__") if getattr(sys, name) is old})
