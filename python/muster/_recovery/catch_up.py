"""Which rank copies its state from which."""

from __future__ import annotations

import array
import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from muster import _job
from muster._group.group import Group, world
from muster._recovery import transfer
from muster._recovery.progress import StateLost, progress


class _Claim(NamedTuple):
    step: int
    holds: int
    group: int  # its lowest rank


def catch_up(step: int, *objects: object, group: object = None) -> int:
    """Bring every rank's `objects` to the highest `step` that any has, and return that step. Every rank must call it.

    An object is anything with `state_dict` and `load_state_dict`, or a dict, list, array or tensor. It is filled in
    place, and only on the ranks that are behind. `group` names the ranks that hold the same state as this one, if not
    all do: a `Group`, a torch process group, a device mesh of one dimension, or a list of ranks.

    If no rank is left that holds some state, it raises `Error`, and the job restarts whole.
    """
    step = operator.index(step)
    for each in objects:
        transfer.check(each)
    if not _job.find_membership():
        _job.init()
        if _job.world_size() == 1:  # no launcher started this process, so no rank is ever replaced
            _job.release()
            return step
    rank, size = _job.rank(), _job.world_size()
    replicas = _ranks_of(group, rank, size)
    holds = progress.begin(step)
    if progress.recovered:
        _drop_gradients(objects)

    everyone = world().subgroup("muster.catch_up", range(size))  # whose messages cannot meet the program's
    assert everyone
    numbers = array.array("q", bytes(8 * 3 * size))
    everyone.all_gather(numbers, array.array("q", _Claim(step, holds, replicas[0])))
    claims = [_Claim(*numbers[i : i + 3]) for i in range(0, len(numbers), 3)]
    if replicas != [other for other, claim in enumerate(claims) if claim.group == replicas[0]]:
        raise ValueError(
            f"catch_up: rank {rank} gives group={replicas}, but not all of those ranks, or not only they, do"
        )

    latest = _latest_step(claims)
    holders = [other for other in replicas if claims[other].holds and claims[other].step == latest]
    behind = sorted(set(replicas) - set(holders))
    for turn, receiver in enumerate(behind):
        source = holders[turn % len(holders)]
        if rank == source:
            transfer.send(objects, everyone, receiver)
        elif rank == receiver:
            progress.copying()
            transfer.receive(objects, everyone, source)
            progress.copied(latest)
    return latest


def _ranks_of(group: Any, rank: int, size: int) -> list[int]:
    dist = sys.modules.get("torch.distributed")
    if hasattr(group, "get_group"):
        group = group.get_group()
    if group is None:
        group = range(size)
    elif isinstance(group, Group):
        group = group.ranks
    elif dist and isinstance(group, dist.ProcessGroup):
        group = dist.get_process_group_ranks(group)
    elif not isinstance(group, Iterable):
        raise TypeError(f"catch_up: group= takes a group or a list of ranks, not {type(group).__name__}")
    ranks = sorted(set(map(operator.index, group)))
    if rank not in ranks or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(f"catch_up: group={ranks} must have this rank, {rank}, and only ranks from 0 to {size - 1}")
    return ranks


def _drop_gradients(objects: tuple[Any, ...]) -> None:
    """Those of the step that failed would be added to the next one's, on the survivors only."""
    for each in objects:
        if hasattr(each, "zero_grad"):
            each.zero_grad()


def _latest_step(claims: list[_Claim]) -> int:
    """The step that every group can reach. All ranks come to the same answer, or the same error."""
    reached: dict[int, int] = {}
    for claim in claims:
        if claim.holds:
            reached[claim.group] = max(claim.step, reached.get(claim.group, claim.step))
    for rank, claim in enumerate(claims):
        if claim.group not in reached:
            raise StateLost(f"no rank is left that holds the state of rank {rank}")
    first, last = min(reached, key=reached.__getitem__), max(reached, key=reached.__getitem__)
    if reached[first] != reached[last]:
        raise StateLost(
            f"the state of rank {first} is held only as of step {reached[first]}, "
            f"but that of rank {last} is at step {reached[last]}"
        )
    return reached[last]
