import os
import types

_world = types.SimpleNamespace(default_pg=None, pg_map={}, pg_group_ranks={})


class ProcessGroup:
    def rank(self):
        return int(os.environ["RANK"])

    def size(self):
        return int(os.environ["WORLD_SIZE"])


def _check_valid_timeout(timeout):
    pass


def _register_process_group(name, group):
    pass


def new_group(name, ranks):
    _check_valid_timeout(None)
    group = ProcessGroup()
    _world.pg_map[group] = "nccl", None
    _register_process_group(name, group)
    _world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(ranks)}
    _world.default_pg = _world.default_pg or group
