"""--warm: a forked rank is like a cold one, and what cannot be forked safely is not."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import beds
from harness import PROGRAMS, eventually, process_state
from terminal import Terminal

# A package that tells which process imported it, in a way that the parent does not notice.
HEAVY = "import os\nimporter = int(os.readlink('/proc/self'))\n"
PRELOADED = "heavy.importer != os.getpid()"


class Site:
    """A folder of installed packages."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, name, source=""):
        (self.folder / f"{name}.py").write_text(HEAVY + textwrap.dedent(source))


@pytest.fixture
def site(muster, monkeypatch):
    site = Site(muster.folder / "site-packages")
    site.folder.mkdir()
    site.install("heavy")
    monkeypatch.setenv("PYTHONPATH", f"{site.folder}:{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the tests edit files within a second
    monkeypatch.syspath_prepend(site.folder)
    return site


def warm(muster, *args, ranks=2, **options):
    return muster.run("run", "--warm", "-n", ranks, *args, **options)


def parents(muster):
    return [pid for pid in muster.processes() if Path(f"/proc/{pid}/cmdline").read_text().startswith("muster-warm")]


@pytest.mark.parametrize(
    "command",
    [
        ["--bind", "cores", sys.executable, "portrait.py", "a b", "", "-c"],
        ["--no-inspect", sys.executable, "-X", "utf8", "-Bum", "portrait", "x"],
        ["./portrait", "x"],
        ["shims/python", "portrait.py"],
    ],
    ids=["script", "module", "shebang", "shim"],
)
def test_a_warm_rank_cannot_be_told_from_a_cold_one(muster, site, command):
    site.install(
        "heavy",
        """
        import atexit, signal, sys
        os.environ["SET_BY_HEAVY"] = "yes"
        os.environ.pop("TZ", None)
        sys.path.append("/added")
        signal.signal(signal.SIGUSR2, print)
        if "--multiprocessing-fork" not in sys.orig_argv:
            atexit.register(os.system, "muster barrier")  # else the first to fail would have the other stopped
            atexit.register(print, "the package's exit hook")
            print("imported")
            print("a warning", file=sys.stderr)
        """,
    )
    muster.script(f"#!{sys.executable}\n" + (PROGRAMS / "self_portrait.py").read_text(), "portrait.py")

    Path("portrait").symlink_to("portrait.py")
    Path("shims").mkdir()
    muster.script(f'#!/bin/sh\nVERSION=3 exec {sys.executable} "$@"', "shims/python")

    def run(*flags):
        with open(muster.script("typed", "input")) as stdin, open(os.devnull) as passed:
            os.set_inheritable(passed.fileno(), True)
            env = {"TZ": "UTC", "LC_ALL": "", "LANG": "C"}
            options = {"stdin": stdin, "env": env, "pass_fds": [passed.fileno()], "status": 1}
            return muster.run("run", "-n", 2, "--label", "always", "--fail-grace", "2m", *flags, *command, **options)

    cold, forked = run(), run("--warm")
    for rank in "01":
        cold_out, out, cold_err, err = (
            re.findall(rf"^\[{rank}\] (.*)", text, re.MULTILINE)
            for text in (cold.stdout, forked.stdout, cold.stderr, forked.stderr)
        )
        portrait, cold_portrait = json.loads(out.pop(1)), json.loads(cold_out.pop(1))
        assert [(cold_portrait[key], seen) for key, seen in portrait.items() if seen != cold_portrait[key]] == []
        assert out == ["imported", "preloaded True", "the script's exit hook", "the package's exit hook"]
        assert cold_out == [line.replace("True", "False") for line in out]
        assert err == cold_err and err[-1] == "ValueError: the end"
    assert "ValueError: the end" in forked.said and not re.search("warm start|starting cold", "".join(forked.said))


def test_unseeded_ranks_differ_and_seeded_ones_match(muster, site):
    site.install("heavy", "import random\nown, seeded = random.Random(), random.Random(1)")
    script = muster.script(f"""
        import os, random, heavy, numpy.random
        print("unseeded", random.random(), numpy.random.rand(), heavy.own.random())
        random.seed(1), numpy.random.seed(1)
        print("seeded", random.random(), numpy.random.rand(), heavy.seeded.random())
        assert ({PRELOADED}) == ("MUSTER_WARM" in os.environ)
    """)
    cold = muster.run("run", "-n", 3, sys.executable, script)
    forked = muster.run("run", "-n", 3, sys.executable, script, env={"MUSTER_WARM": 1})
    assert forked.said == [] and forked.lines[:3] == cold.lines[:3]
    assert len({word for line in forked.lines[3:] for word in line.split()[1:]}) == 9


UNSAFE = {
    "reads RANK": "rank = os.environ.get('RANK')",
    "reads MASTER_PORT": "port = os.environb[b'MASTER_PORT']",
    "reads LOCAL_RANK": "import ctypes as c\nget = c.CDLL(None).getenv\nget.restype = c.c_char_p\nget(b'LOCAL_RANK')",
    "reads PMI_RANK": "rank = [int(value) for name, value in os.environ.items() if name == 'PMI_RANK']",
    "keeps a copy of the rank's variables": "saved = os.environ.copy()",
    "starts threads": "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()",
    "starts a process": "import subprocess as s\nchild = s.Popen(['sleep', '600'], stdout=s.DEVNULL, stderr=s.DEVNULL)",
    "log open": "log = open('log', 'a')",
    "makes shared memory": "import mmap\nmemory = mmap.mmap(-1, 4096)",
    "makes a temporary folder": "import tempfile\nfolder = tempfile.TemporaryDirectory()",
    "sets an alarm": "import signal\nsignal.alarm(600)",
    "keeps its process id": "pid = os.getpid()",
    "draws random bytes": "import uuid\nname = uuid.uuid4()",
    "seeds Python's random numbers": "import random\nrandom.seed(0)",
    "seeds numpy's random numbers": "import numpy\nnumpy.random.seed(0)",
    "initialises CUDA": "import sys, types\nsys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=object)",
    "changes the working folder": "os.chdir('/')",
    "mine.py, which is no installed package": "import mine",
}


@pytest.mark.parametrize("why", UNSAFE)
def test_an_unsafe_package_is_left_to_the_ranks(muster, site, why):
    site.install("beneath")
    site.install("unsafe", "import beneath\nprint('imported')\n" + UNSAFE[why])
    muster.script("", "mine.py")
    script = muster.script("""
        import os, unsafe, heavy
        print(*(package.importer != os.getpid() for package in (unsafe.beneath, unsafe, heavy)))
    """)
    job = warm(muster, sys.executable, script)
    assert job.lines == ["True False True"] * 2 + ["imported"] * 2
    [line] = job.said
    assert line.startswith("warm start: each rank imports unsafe cold, as ") and why in line


def test_a_pass_over_the_variables_that_keeps_none_of_a_ranks_is_safe(muster, site):
    site.install("heavy", "ours = {k: v for k, v in os.environ.items() if k.startswith('OURS')}\nos.system('true')")
    job = warm(muster, sys.executable, "-c", f"import os, heavy; print({PRELOADED}, heavy.ours)", env={"OURS": 1})
    assert (job.lines, job.said) == (["True {'OURS': '1'}"] * 2, [])


def test_what_follows_an_unsafe_package_that_sets_variables_is_not_preloaded(muster, site):
    site.install("pin", "os.environ['DEVICE'] = os.environ['LOCAL_RANK']")
    site.install("heavy", "device = os.environ.get('DEVICE')")
    assert warm(muster, sys.executable, "-c", "import pin, heavy; print(heavy.device)").lines == ["0", "1"]


@pytest.mark.parametrize(
    ("before", "preloaded"),
    [
        ("os.environ['SETTING'] = '7'", True),
        ("os.environ.setdefault('SETTING', '7')", True),
        ("import constant", True),
        ("os.environ['SETTING'] = str(3 + 4)", False),
        ("os.putenv('A', 'b'); os.environ.update(SETTING='7')", False),
        ("import computed", False),
    ],
)
def test_a_variable_that_the_script_sets_first_reaches_the_import(muster, site, before, preloaded):
    site.install("heavy", "setting = os.environ.get('SETTING')")
    muster.script("import os\nprint('mine', os.getpid())\nos.environ['SETTING'] = '7'", "constant.py")
    muster.script("import os\ndef setup(): os.environ['SETTING'] = '7'\nsetup()", "computed.py")
    script = muster.script(f"import os\n{before}\nimport heavy\nprint(heavy.setting, {PRELOADED}, 'mine', os.getpid())")
    job = warm(muster, sys.executable, script, ranks=1)
    assert job.lines[0].startswith(f"7 {preloaded}") and len(set(re.findall(r"mine \d+", job.stdout))) == 1
    assert len(job.said) == (not preloaded) and all("imports heavy cold, as line" in line for line in job.said)


def test_the_users_sitecustomize_runs_in_each_rank_and_before_the_imports_that_it_could_change(muster, site):
    site.install("heavy", "setting = os.environ.get('SETTING')")
    site.install("sitecustomize", "os.environ['SETTING'] = os.environ['RANK']")
    assert warm(muster, sys.executable, "-c", "import heavy; print(heavy.setting)").lines == ["0", "1"]


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["sh", "-c", f"{sys.executable} script.py"], "sh is not Python"),
        (["./python", "script.py"], "./python is not Python"),
        ([sys.executable, "-E", "script.py"], "Python has the option -E"),
        ([sys.executable, "-uS", "script.py"], "Python has the option -uS"),
        ([sys.executable, "hidden/script.py"], "hidden/random.py hides a module"),
    ],
)
def test_a_program_that_cannot_be_warmed_starts_cold_with_one_line(muster, command, why):
    (muster.folder / "hidden").mkdir()
    muster.script("", "hidden/random.py")
    muster.script(f'#!/bin/sh\nexec {sys.executable} "$@"', "python")
    for name in "script.py", "hidden/script.py":
        muster.script("import os; print(os.environ.get('RANK'), file=open('ran', 'a'))", name)
    [line] = warm(muster, *command).said
    assert line.startswith("starting cold: ") and why in line
    assert sorted(Path("ran").read_text().split()) == ["0", "1"]


def test_a_failing_import_fails_as_it_does_cold(muster, site):
    script = muster.script("try:\n    import optional\nexcept ImportError:\n    pass\nimport heavy, absent")
    job = warm(muster, "--max-restarts", 1, sys.executable, script, ranks=1, status=1)
    why = "ModuleNotFoundError: No module named 'absent'"
    assert [line for line in job.said if "cold" in line] == [f"starting cold: importing absent fails: {why}"]
    assert job.said[-1] == why


def test_a_bad_value_of_the_variable_is_refused(muster):
    assert muster.run("run", "true", env={"MUSTER_WARM": "yes"}, status=None).said == ["MUSTER_WARM=yes: give 1 or 0"]


STAYS = """
    import os, subprocess, time, heavy, mine
    null = subprocess.DEVNULL
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=null, stderr=null)
    print("up", os.environ["MUSTER_ATTEMPT"], os.getpid(), daemon.pid, heavy.importer, mine.version)
    time.sleep(600)
"""


class Job:
    """Two ranks that stay, each with a daemon."""

    def __init__(self, muster):
        muster.script("version = 'first'", "mine.py")
        launcher = "run", "--warm", "-n", 2, "--max-restarts", 9, sys.executable
        self.running, self.attempt = muster.start(*launcher, muster.script(STAYS)), -1
        self._await_attempt()

    def _await_attempt(self):
        self.attempt += 1
        found = self.running.expect(rf"up {self.attempt} (\d+) (\d+) (\d+) (\w+)$", 2)
        self.ranks, self.daemons, self.importers = ({int(each[i]) for each in found} for i in range(3))
        self.version = found[0][3]

    def restart(self):
        old = self.ranks | self.daemons
        os.kill(min(self.ranks), signal.SIGKILL)
        self._await_attempt()
        assert not any(map(process_state, old))
        assert len(self.importers) == 1 and not self.importers & self.ranks


def test_restarts_fork_from_one_parent_and_see_edits(muster, site):
    job = Job(muster)
    [parent] = parents(muster)
    assert b"MUSTER_RANK" not in Path(f"/proc/{parent}/environ").read_bytes()
    first = job.importers
    muster.script("version = 'edited'", "mine.py")
    os.kill(parent, signal.SIGSTOP)
    job.restart()
    assert (job.importers, job.version, parents(muster)) == (first, "edited", [parent])

    site.install("heavy", "version = os.environ.get('VERSION')")
    muster.script("from heavy import version", "mine.py")
    muster.script("import os; os.environ['VERSION'] = 'set'\n" + textwrap.dedent(STAYS))
    job.restart()
    assert job.version == "set" and not process_state(parent)
    job.running.signal(signal.SIGTERM)
    assert not re.search("warm start|starting cold", "".join(job.running.wait(143).said)) and muster.processes() == []


def test_a_parent_that_dies_is_replaced_and_nothing_outlives_a_killed_muster(muster, site):
    job = Job(muster)
    first, [parent] = job.importers, parents(muster)
    os.kill(parent, signal.SIGKILL)
    eventually(lambda: not process_state(parent))
    assert all(map(process_state, job.ranks))
    job.restart()
    assert job.importers != first
    job.running.signal(signal.SIGKILL)
    eventually(lambda: not muster.processes(), "all processes to end")


def test_a_recovery_forks_the_new_rank_from_the_same_parent(muster, site):
    script = muster.script("""
        import os, heavy, muster

        @muster.recoverable
        def work():
            muster.barrier()
            if (muster.rank(), os.environ["MUSTER_ATTEMPT"]) == (1, "0"):
                os._exit(1)
            muster.barrier()

        work()
        print(os.environ["MUSTER_ATTEMPT"] if muster.rank() else "", heavy.importer)
    """)
    survivor, newcomer = warm(muster, "--max-restarts", 1, sys.executable, script).lines
    assert newcomer == "1" + survivor


def test_a_stand_in_is_warm_by_the_variable_and_gives_each_rank_its_arguments(muster, site):
    script = muster.script(f"import os, sys, heavy; print(sys.argv[1:], {PRELOADED})")
    env = {"MUSTER_WARM": 1, "PYTHON_EXEC": sys.executable}
    job = muster.run("torchrun", "--nproc-per-node", 2, script, "--local=${local_rank}", "x", env=env)
    assert job.lines == ["['--local=0', 'x'] True", "['--local=1', 'x'] True"]


SLOW = """
    import time
    if not os.path.exists("importing"):
        open("importing", "w").close()
        time.sleep(600)
"""


def test_a_parent_that_dies_while_it_imports_costs_only_the_warmth(muster, site):
    site.install("heavy", SLOW)
    job = muster.start("run", "--warm", "-n", 2, sys.executable, "-c", f"import os, heavy; print({PRELOADED})")
    eventually(Path("importing").exists)
    os.killpg(os.getpgid(parents(muster)[0]), signal.SIGKILL)
    assert (job.wait().lines, job.said) == (["False"] * 2, ["starting cold: its parent has died"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_job_while_the_parent_imports(muster, site, number):
    site.install("heavy", SLOW)
    job = muster.start("run", "--warm", "--grace", "10m", "-n", 2, sys.executable, "-c", "import heavy")
    eventually(Path("importing").exists)
    job.signal(number)
    job.wait(143 if number == signal.SIGTERM else -number)
    eventually(lambda: not muster.processes(), "all processes to end")


def test_a_parent_that_is_busy_importing_is_no_hang_and_one_that_sleeps_is(muster, site):
    site.install("heavy", "import time\nend = time.monotonic() + 4\nwhile time.monotonic() < end: pass")
    site.install("stuck", SLOW)
    busy, stuck = (
        muster.start("run", "--warm", "--hang-timeout", "2s", "-n", 2, sys.executable, "-c", f"import {package}")
        for package in ("heavy", "stuck")
    )
    busy.wait(0)
    stuck.wait(124)


def test_a_warm_rank_reads_the_terminal_and_is_suspended_with_the_job(muster, site):
    muster.script(
        f"import os, sys, heavy\nprint('pid', os.getpid(), {PRELOADED}, sys.stdin.isatty())\nprint(input() * 2)"
    )
    terminal = Terminal(muster)
    terminal.type(f"muster run --warm -n 1 {sys.executable} script.py\n")
    pid = terminal.expect(r"pid (\d+) True True")[1]
    terminal.type("\x1a")
    terminal.expect("Stopped")
    assert process_state(pid) == "T"
    terminal.type("fg\n")
    eventually(lambda: process_state(pid) != "T")
    terminal.type("echo\n")
    terminal.expect("echoecho")
    assert terminal.status() == 0


def test_a_pool_forks_its_workers_from_a_parent_with_the_drivers_packages(muster, site):
    driver = muster.script("""
        import os, sys, warnings, heavy, mine, muster
        warnings.simplefilter("error")

        def look():
            names = [name for name in os.environ if "WARM" in name]
            return getattr(sys.modules.get("heavy"), "importer", 0), "mine" in sys.modules, names, sys.path, sys.argv

        with muster.Pool(2) as pool:
            [(_, *cold), _] = pool.submit_sync(look)
        with muster.Pool(2, warm=True) as pool:
            seen = pool.submit_sync(look)
            pool.restart()
            seen += pool.submit_sync(look)
            assert pool.options(ranks=[1]).submit(os._exit, 1)[0].exception() and pool.repair() == [1]
            seen += pool.submit_sync(look)
        assert seen[0][0] and seen == [(seen[0][0], *cold)] * 6, (seen, cold)
    """)
    muster.script("", "mine.py")
    assert "cold" not in muster.spawn(sys.executable, driver).wait().stderr


def test_the_pool_of_a_warm_job_is_warm(muster, site):
    driver = "import sys, heavy, muster; print(muster.Pool().submit_sync(lambda: 'heavy' in sys.modules))"
    job = muster.run("drive", "--warm", "-n", 2, sys.executable, "-c", driver)
    assert (job.stdout, job.stderr) == ("[True, True]\n", "")


def test_mpi_is_initialised_only_in_the_ranks(muster):
    job = warm(muster, beds.python("torch"), PROGRAMS / "mpi_sum.py")
    assert job.lines == ["0 2 1", "1 2 1"] and "initialises MPI" in job.said[0]


def test_a_native_thread_pool_keeps_its_package_out_of_the_parent(muster, site):
    source = muster.script(
        "int team(void) { int n = 0;\n#pragma omp parallel reduction(+:n)\nn++;\nreturn n; }", "team.c"
    )
    subprocess.run([beds.compiler("gcc", "omp.h"), "-fopenmp", "-shared", "-fPIC", "-o", "team.so", source], check=True)
    site.install("heavy", "import ctypes\nteam = ctypes.CDLL('./team.so').team\nteam()")
    job = warm(muster, sys.executable, "-c", "import heavy; print(heavy.team())", env={"OMP_NUM_THREADS": 3})
    assert job.lines == ["3", "3"] and "starts threads" in job.said[0]
