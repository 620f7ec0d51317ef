"""Run Python on a gang of processes: as the ranks of a job, or as a pool of warm workers for one driver's tasks."""

from muster._env import split_mpi_env
from muster._errors import Error, RankDied, TaskError, Timeout
from muster._job import barrier, heartbeat, init, rank, release, role, state, world_size

TYPE_CHECKING = False  # importing typing would slow every worker's start
if TYPE_CHECKING:
    from muster._group.group import Group, bridge, group, mesh, task_group, world
    from muster._pool.pool import Pool
    from muster._pool.stream import Stream
    from muster._recovery.catch_up import catch_up
    from muster._recovery.recoverable import recoverable
    from muster._store import Store, store

__all__ = [
    "Error",
    "Group",
    "Pool",
    "RankDied",
    "Store",
    "Stream",
    "TaskError",
    "Timeout",
    "barrier",
    "bridge",
    "catch_up",
    "group",
    "heartbeat",
    "init",
    "mesh",
    "rank",
    "recoverable",
    "release",
    "role",
    "split_mpi_env",
    "state",
    "store",
    "task_group",
    "world",
    "world_size",
]

# Names that are imported on first use, since most workers never need them.
_LAZY = {"Pool": "muster._pool.pool", "Stream": "muster._pool.stream"}
_LAZY |= dict.fromkeys(["Group", "bridge", "group", "mesh", "task_group", "world"], "muster._group.group")
_LAZY |= dict.fromkeys(["Store", "store"], "muster._store")
_LAZY |= {"catch_up": "muster._recovery.catch_up", "recoverable": "muster._recovery.recoverable"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'muster' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_LAZY[name], fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
