"""Imports a plan's packages, and leaves out those whose import a fork cannot stand in for.

An import cannot be undone, so each is tried in a fork. If all is well, that fork goes on as the parent and the old
one exits. If not, the fork says why and exits, and the old parent goes on as if nothing had happened.
"""

from __future__ import annotations

import gc
import itertools
import marshal
import os
import random
import re
import signal
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

from muster_warm import process
from muster_warm.plan import LAZY, Assign, Import, Plan, Step, is_installed

# These are known to keep nothing that matters of the process id or of random bytes.
_TRUSTED = sys.stdlib_module_names | {"joblib", "numpy", "scipy", "torch", "transformers"}
_SETS_VARIABLES = re.compile(rb"environ(\[.*\] *=[^=]|\.(setdefault|update|pop))|putenv|sys\.path\.")


class Cold(Exception):
    """The ranks cannot be forked, for this reason."""


class Preloader:
    def __init__(self, plan: Plan, rank_variables: list[str]) -> None:
        self.plan = plan
        self.rank_variables = set(rank_variables)
        self.left_out: dict[str, str] = {}  # why, by module
        self.assigned: dict[bytes, bytes] = {}  # in the program's stead, which will do so again
        self.generators: weakref.WeakSet[random.Random] = weakref.WeakSet()  # that nobody has seeded

    def run(self) -> None:
        # Imports make little garbage, and looking for it takes a good part of their time.
        threshold = gc.get_threshold()
        gc.set_threshold(0)
        if self._take(self.plan.steps, nested=False):
            for package, module in LAZY.items():
                if package in sys.modules:
                    self._take([Import(module, optional=True, lazy=True)], nested=True)
        if not gc.get_threshold()[0]:
            gc.set_threshold(*threshold)
        gc.freeze()  # else each rank's collector would write to, and so copy, most of the shared pages

    def _take(self, steps: Sequence[Step], nested: bool) -> bool:
        """Returns whether later imports may still be preloaded."""
        for package, group in itertools.groupby(steps, lambda step: step[0].partition(".")[0]):
            todo = list(group)
            for step in todo:
                if isinstance(step, Assign):
                    self._assign(step)
            imports = [step for step in todo if isinstance(step, Import) and not _is_done(step)]
            while imports and package not in self.left_out:
                verdict = _Trial(self).run(imports)
                if verdict is None:
                    break
                at, why, failed, before, sets_variables = verdict
                step = imports[at]
                if failed and not step.optional:
                    raise Cold(f"importing {step.module} fails: {why}")
                if not failed and not nested:
                    self.left_out[step.module if package in sys.modules or at else package] = why
                # What had gone well before the trouble, such as the torch beneath another package, is done again.
                again = [Assign(*each) if isinstance(each, tuple) else Import(each, optional=True) for each in before]
                if not self._take([*imports[:at], *([] if nested else again)], nested=True) or sets_variables:
                    return False
                imports = [] if step.optional else imports[at + 1 :]
        return True

    def _assign(self, step: Assign) -> None:
        name = os.fsencode(step.variable)
        if step.variable not in self.rank_variables and (step.overwrite or name not in os.environb):
            self.assigned[name] = os.environb[name] = os.fsencode(step.value)


def _is_done(step: Import) -> bool:
    module = sys.modules.get(step.module)
    return module is not None and all(name in vars(module) for name in step.names)


class _RankName(str):
    """The name of a rank's variable, as a pass over all variables finds it. Most such passes look for others."""


class _RankValue(str):
    """The value that such a pass finds. It is a read only if the package uses it, or keeps it."""

    use: Callable[[], None]

    def _use(self, *_: object) -> Any:
        self.use()

    __eq__ = __ne__ = __int__ = __float__ = __len__ = __str__ = __format__ = _use
    __hash__ = str.__hash__


class _Pid(int):
    """A process id that is an object of its own, so that its references can be counted."""


def _watched_environ(trial: _Trial) -> type:
    class Watched(os._Environ):  # type: ignore[type-arg]
        __slots__ = ()

        def __getitem__(self, name: Any) -> Any:
            if isinstance(name, _RankName):
                value = _RankValue()
                value.use = lambda: trial.variable_read(name)
                trial.values.append(weakref.ref(value))
                return value
            trial.variable_read(os.fsdecode(name))
            return super().__getitem__(name)

        def __setitem__(self, name: Any, value: Any) -> None:
            super().__setitem__(name, value)
            trial.events.append((_importer(), (os.fsdecode(name), os.fsdecode(value))))

        def __iter__(self) -> Any:
            yield from super().__iter__()
            if self is os.environ:
                yield from map(_RankName, trial.preloader.rank_variables)

    return Watched


def _importing() -> list[FrameType]:
    """The frames of the modules that are being imported, innermost first."""
    frames, frame = [], sys._getframe()
    while frame.f_back and frame.f_code is not _Trial.run.__code__:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__"):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _importer() -> str:
    return next((frame.f_globals["__spec__"].name.partition(".")[0] for frame in _importing()), "")


class _Trial:
    """Some imports, in a fork that is watched."""

    def __init__(self, preloader: Preloader) -> None:
        self.preloader = preloader
        self.events: list[tuple[str, str | tuple[str, str]]] = []  # a package, and its module or the variable it set
        self.values: list[weakref.ref[_RankValue]] = []
        self.pids: list[tuple[str, _Pid]] = []  # by the package that asked
        self.ready_for_forks: set[str] = set()
        self.first_folders = os.getcwd(), sys.path[0]
        self.watching = False
        self.at = 0
        self.torch_seed: int | None = None

    def run(self, imports: list[Import]) -> tuple[int, str, bool, list[Any], bool] | None:
        """Returns None in the new parent. In the old one, it returns which import went wrong, and how."""
        self.imports, old, sizes = imports, os.getpid(), [os.fstat(fd).st_size for fd in (1, 2)]
        reader, self.verdict = os.pipe()
        pid = os.fork()
        if pid:
            os.close(self.verdict)
            with open(reader, "rb") as pipe:
                try:
                    verdict = marshal.load(pipe)
                except EOFError:
                    verdict = 0, "it ends the process", False, [], True
            if verdict is None:
                os._exit(0)
            os.waitpid(pid, 0)
            for fd, size in zip((1, 2), sizes, strict=True):
                os.ftruncate(fd, size)
                os.lseek(fd, size, os.SEEK_SET)
            return verdict  # type: ignore[no-any-return]
        os.close(reader)
        process.die_with_parent()
        undo, descriptors = self._watch(), process.descriptors()
        for self.at, step in enumerate(imports):
            loaded = len(sys.modules)
            try:
                module = __import__(step.module, fromlist=step.names)
                for name in set(step.names) - {"*"}:
                    getattr(module, name)  # which is when a lazy package imports
            except BaseException as error:
                self._reject(f"{type(error).__name__}: {error}", failed=True)
            if len(sys.modules) != loaded:
                self.watching = False
                if self._inspect(descriptors):
                    gc.collect()  # it may be only garbage
                    if why := self._inspect(descriptors):
                        self._reject(why, finished=True)
                self.watching = True
        undo()
        process.die_with_parent(False)
        os.write(self.verdict, marshal.dumps(None))
        os.close(self.verdict)
        process.await_adoption(old)
        return None

    def _reject(self, why: str, failed: bool = False, finished: bool = False) -> NoReturn:
        self.watching = False
        frames = _importing()
        if not failed:
            why = f"{frames[0].f_globals['__spec__'].name if frames else 'it'} {why}"
        culprits = {frame.f_globals["__spec__"].name.partition(".")[0] for frame in frames}
        culprits.add(self.imports[self.at].module.partition(".")[0])
        before = [
            what
            for package, what in self.events
            if (package in culprits if isinstance(what, tuple) else package not in culprits and what in sys.modules)
        ]
        # The rest of a module that was cut short could have prepared something for the packages that follow.
        sets_variables = any(isinstance(what, tuple) for what in before) and finished
        for frame in frames:
            with open(frame.f_code.co_filename if os.path.isfile(frame.f_code.co_filename) else os.devnull, "rb") as f:
                sets_variables |= bool(_SETS_VARIABLES.search(b"".join(f.readlines()[frame.f_lineno - 1 :])))
        process.kill_children()
        with open(self.verdict, "wb") as pipe:
            marshal.dump((self.at, why.partition("\n")[0], failed, before, sets_variables), pipe)
        os._exit(0)

    def _watch(self) -> Callable[[], None]:
        """Begin to watch what the imports do, and return how to stop."""
        replaced: list[tuple[object, str, object, object]] = []

        def before(owner: object, name: str, check: Callable[..., None]) -> None:
            original = getattr(owner, name)

            def watched(*args: Any, **kwargs: Any) -> Any:
                if self.watching:
                    check(*args, **kwargs)
                return original(*args, **kwargs)

            replaced.append((owner, name, original, watched))
            setattr(owner, name, watched)

        def seeded(generator: random.Random, a: object = None, version: int = 2) -> None:
            (self.preloader.generators.add if a is None else self.preloader.generators.discard)(generator)

        def getpid(original: Callable[[], int] = os.getpid) -> int:
            if not self.watching or _importer() in _TRUSTED:
                return original()
            self.pids.append((_importer(), _Pid(original())))
            return self.pids[-1][1]

        replaced.append((os, "getpid", os.getpid, getpid))
        os.getpid = getpid
        before(os, "urandom", lambda _: self.distrust("draws random bytes"))
        before(random, "_urandom", lambda _: self.distrust("draws random bytes"))
        before(random, "seed", lambda *_, **__: self._reject("seeds Python's random numbers"))
        before(tempfile, "mkdtemp", lambda *_, **__: self._reject("makes a temporary folder"))
        before(os, "register_at_fork", lambda **_: self.ready_for_forks.add(_importer()))
        before(random.Random, "seed", seeded)
        os.environ.__class__ = os.environb.__class__ = _watched_environ(self)
        self.native_reads = process.NativeReads(self.preloader.rank_variables)
        sys.meta_path.insert(0, self)
        self.watching = True

        def undo() -> None:
            self.watching = False
            sys.meta_path.remove(self)
            self.native_reads.close()
            os.environ.__class__ = os.environb.__class__ = os._Environ
            for owner, name, original, watched in replaced:
                if getattr(owner, name) is watched:
                    setattr(owner, name, original)

        return undo

    def distrust(self, what: str) -> None:
        if self.watching and (importer := _importer()) and importer not in _TRUSTED:
            self._reject(what)

    def variable_read(self, name: str) -> None:
        if not self.watching:
            return
        if name in self.preloader.rank_variables:
            self._reject(f"reads {name}")
        # The program may set it between its own imports and this one.
        if self.imports[self.at].lazy and os.fsencode(name) not in self.preloader.assigned:
            quoted = re.compile(b"[\"']" + re.escape(os.fsencode(name)) + b"[\"']")
            if any(map(quoted.search, self.preloader.plan.sources.values())):
                self._reject(f"reads {name}")

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """As the first finder, this sees each module before it runs."""
        if not self.watching:
            return None
        if self.torch_seed is None and (generator := _torch_generator()):
            self.torch_seed = generator.initial_seed()
        if variable := self.native_reads.first():
            self._reject(f"reads {variable}")
        if name == "mpi4py.MPI":
            self._reject("initialises MPI")
        self.events.append((name.partition(".")[0], name))
        if path is not None:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.has_location and not is_installed(spec):
            self._reject(f"imports {spec.origin}, which is no installed package")
        return spec

    def _inspect(self, descriptors: dict[int, str]) -> str | None:
        """What an import has left behind that ranks must not share, or that a fork would lose."""
        cuda = sys.modules.get("torch.cuda")
        opened = [target for fd, target in process.descriptors().items() if descriptors.get(fd) != target]
        if (cuda and cuda.is_initialized()) or any(target.startswith("/dev/nvidia") for target in opened):
            return "initialises CUDA"
        if any(value() is not None for value in self.values):
            return "keeps a copy of the rank's variables"
        # The tuple has one reference, and the argument is another.
        if any(sys.getrefcount(each[1]) > 2 and each[0] not in self.ready_for_forks for each in self.pids):
            return "keeps its process id"
        if name := self.native_reads.first():
            return f"reads {name}"
        if process.mpi_is_initialised():
            return "initialises MPI"
        if process.threads():
            return "starts threads"
        if process.has_children():
            return "starts a process"
        if opened := [target for target in opened if target not in (os.devnull, "/dev/urandom")]:
            return f"keeps {opened[0]} open"
        if any(mode == "rw-s" and "__KMP_REGISTERED_LIB" not in file for mode, file in process.mappings()):
            return "makes shared memory"
        if (os.getcwd(), sys.path[0]) != self.first_folders:
            return "changes the working folder, or the first on sys.path"
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            return "sets an alarm"
        if self.torch_seed is not None and _torch_generator().initial_seed() != self.torch_seed:
            return "seeds torch's random numbers"
        if (numpy := _numpy_generator()) and getattr(numpy, "_seed_seq", 0) is None:
            return "seeds numpy's random numbers"
        return None


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch._C"), "default_generator", None)


def _numpy_generator() -> Any:
    return getattr(getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None), "_bit_generator", None)


def renew(generators: weakref.WeakSet[random.Random]) -> None:
    """Give a forked rank random numbers and ids of its own. Python does so for the module random."""
    for generator in generators:
        generator.seed()
    if torch := _torch_generator():
        torch.seed()
    if numpy := _numpy_generator():
        numpy.__init__()
    if threading := sys.modules.get("threading"):
        threading.main_thread()._native_id = threading.get_native_id()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        multiprocessing.current_process().authkey = os.urandom(32)
