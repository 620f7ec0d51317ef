"""Groups across roles."""

import json
import re
import sys

import pytest

import beds
from beds.network import Network
from gangs import agents, finish, learn_through_a_kill, roles
from harness import eventually

# The members are b:1, b:0 and a:0. Each prints its position, and what it has got.
COLLECTIVES = """
    import array, muster
    group = muster.bridge("x", b=[1, 0], a=[0])
    if group:
        assert group is muster.bridge("x", b=[1, 0], a=[0]) is muster.group("x")
        large = array.array("q", [group.rank]) * 300_000
        group.all_reduce(large)
        names, pair = group.all_gather_object(muster.role()), group.subgroup("pair", [0, 2])
        assert not pair or pair is muster.group("pair")
        print(group.rank, group.size, set(large), names, pair and pair.broadcast_object("b"))
    else:
        print("outside")
    muster.world().barrier()
"""
GOT = [f"{rank} 3 {{3}} ['b', 'b', 'a'] {pair}" for rank, pair in enumerate(["b", None, "b"])] + ["outside"]


def run(muster, text, *flags, status=0, python=sys.executable):
    return muster.run("run", *flags, python, muster.script(text), status=status)


def test_collectives_across_roles(muster):
    assert run(muster, COLLECTIVES, *roles("a=2", "b=2")).lines == GOT


def test_collectives_across_roles_and_machines(muster):
    with Network() as net:
        program = *roles("a=2", "b=2"), sys.executable, muster.script(COLLECTIVES)
        assert finish(agents(muster, net, "run", *program, nodes=3)) == GOT


def test_go_and_python_share_a_bridge_and_their_stores(muster, go_program):
    script = muster.script("""
        import array, muster
        data = array.array("q", [40])
        muster.store().set("key", "value")
        muster.bridge("x", python=None, go=None).all_reduce(data)
        print(data[0])
    """)
    described = f"python=1 {sys.executable} {script}", f"go=2 {go_program('test/programs/bridge_go')}"
    assert muster.run("run", *roles(*described)).lines == ["42", "go 1 [42] value", "go 2 [42] value"]


def test_torch_uses_a_bridge_beside_its_own_group(muster):
    text = """
        import torch, torch.distributed as dist, muster, muster.torch
        dist.init_process_group("gloo")
        for _ in range(2):
            bridge = muster.bridge("x", a=[1], b=None)
            if bridge:
                group, sent = muster.torch.process_group(bridge), torch.tensor([float(bridge.rank + 5)])
                dist.broadcast(sent, src=0, group=group)
                dist.all_reduce(sent, group=group)
                print(muster.role(), group.rank(), sent.item())
                bridge.close()
        dist.barrier()
        dist.destroy_process_group()
    """
    job = run(muster, text, *roles("a=2", "b=2"), python=beds.python("torch"))
    assert job.lines == sorted(["a 0 15.0", "b 1 15.0", "b 2 15.0"] * 2)


@pytest.mark.parametrize("victim", [0, 1], ids=["a member", "no member"])
@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_a_new_attempt_fails_the_bridge_which_can_be_made_again(muster, victim, death):
    text = f"""
        import os, time, muster
        attempt = int(os.environ["MUSTER_ATTEMPT"])
        group = muster.bridge("x", a=None, b=[0])
        if group:
            group.barrier()
        if muster.role() == "b" and attempt == 0:
            muster.barrier()
            {death} if muster.rank() == {victim} else time.sleep(600)
        if muster.role() == "a":
            try:
                group.barrier()
            except muster.RankDied as error:
                print(error.rank, error)
            group = muster.bridge("x", a=None, b=[0])
            group.barrier()
        if group:
            print(group.all_gather_object(attempt))
    """
    job = run(muster, text, "--max-restarts", 1, *roles("a=1", "b=2"))
    assert job.lines[1:] == ["[0, 1]"] * 2
    assert re.fullmatch(
        r'1 bridge "x": lost rank 1, .*role b.* begins a new attempt: make the bridge again', job.lines[0]
    )


def test_a_recovery_fails_the_bridge_too(muster):
    text = """
        import os, muster
        def meet():
            group = muster.bridge("x", a=None, b=None)
            group.barrier()
            if muster.role() == "b" and muster.rank() == 1 and os.environ["MUSTER_ATTEMPT"] == "0":
                os.kill(os.getpid(), 9)
            return group.all_gather_object(os.environ["MUSTER_ATTEMPT"])
        if muster.role() == "b":
            muster.recoverable(meet)()
        else:
            try:
                meet()
            except muster.RankDied as error:
                print("begins a new attempt" in str(error), meet())
    """
    job = run(muster, text, "--max-restarts", 1, *roles("a=1", "b=2"))
    assert job.lines == ["True ['0', '1', '1']"] and not any("restarting" in line for line in job.said)


def test_the_verdict_names_the_member_that_died_and_not_those_who_lost_it(muster):
    text = """
        import atexit, time, muster
        if muster.role() == "b":
            atexit.register(time.sleep, 1.5)  # so it leaves the bridge long before it ends
        group = muster.bridge("x", a=None, b=None)
        group.barrier()
        1 / 0 if muster.role() == "b" else group.barrier()
    """
    job = run(muster, text, *roles("a=2", "b=1"), status=1)
    assert job.said[0].startswith("role b: rank 0 (") and "ZeroDivisionError" in "".join(job.said)


@pytest.mark.parametrize("size", [1, 2], ids=["its role has finished", "its role runs on"])
def test_a_member_that_ends_without_making_the_bridge_is_named(muster, size):
    text = """
        import time, muster
        if muster.role() == "a":
            try:
                muster.bridge("x", a=None, b=[0]).barrier()
            except muster.RankDied as error:
                print(error)
        elif muster.rank():
            time.sleep(600)
    """
    job = run(muster, text, "--until", "a", *roles("a=1", f"b={size}"))
    assert job.lines == ['bridge "x": lost rank 1, which is rank 0 of role b and has ended']


def test_a_timeout_and_status_name_who_is_missing(muster):
    script = muster.script("""
        import muster
        if muster.role() == "a":
            try:
                muster.bridge("x", a=None, b=None).barrier(timeout=0.1)
            except muster.Timeout as error:
                print(error.ranks, error)
        else:
            muster.store().wait("go")
        muster.bridge("x", a=None, b=None).barrier()
    """)
    opener = "c=1 sh -c 'until [ -e go ]; do sleep 0.05; done; muster kv --role b set go now'"
    job = muster.start("run", *roles("a=1", "b=2", opener), sys.executable, script)
    job.expect(r'^\[1, 2\] bridge "x": b:0-1 have not made it')
    wait = eventually(lambda: json.loads(muster.run("status", "--json").stdout)["ranks"][0].get("wait"))
    assert (wait["what"], wait["for"]) == ('the making of bridge "x"', "b:0-1")
    (muster.folder / "go").touch()
    job.wait()


def test_a_hang_is_blamed_on_the_role_of_the_member_that_is_awaited(muster):
    text = """
        import array, time, muster
        group = muster.bridge("x", a=[0], b=None)
        if group:
            group.barrier()
        muster.barrier()
        if muster.rank() == 1:
            time.sleep(600)
        group.recv(array.array("q", [0]), 2 if muster.role() == "a" else 0)
    """
    job = run(muster, text, "--hang-timeout", 3, "--report", "report.json", *roles("a=2", "b=2"), status=124)
    assert muster.report()["message"][0].startswith("role b: "), job.stderr


def test_bad_members(muster):
    text = """
        import muster
        muster.world().subgroup("taken", [0])
        for name, members in [
            ("x", dict(c=None)), ("x", dict(a=[0, 0])), ("x", dict(a=[0], b=[1])), ("x", {}), ("x", dict(a=[])),
            ("", dict(a=None)), ("taken", dict(a=None)),
        ] * (muster.role() == "a"):
            try:
                muster.bridge(name, **members)
            except muster.Error as error:
                print(error)
        try:
            muster.bridge("y", **{muster.role(): None, "ab"[muster.role() == "a"]: None}).barrier()
        except muster.Error as error:
            assert 'bridge "y": its members disagree on who they are' in str(error), error
        else:
            raise AssertionError
    """
    assert run(muster, text, *roles("a=1", "b=1")).stdout.splitlines() == [
        'bridge "x": the job has no role "c": it has a, b',
        'bridge "x": it lists rank 0 of role a twice',
        'bridge "x": there is no rank 1 of role b, whose last is 0',
        *['bridge "x": it has no members'] * 2,
        "a bridge needs a name",
        'the name "taken" belongs to another group: close that one before naming this bridge so',
    ]


def test_pools_keep_a_bridge_from_task_to_task_and_a_failed_task_leaves_nobody_waiting(muster):
    driver = muster.script("""
        import os, muster
        a, b = muster.Pool(role="a"), muster.Pool(role="b")

        def meet():
            return muster.bridge("x", a=None, b=None).all_gather_object(muster.role())

        def both():
            waiting = a.submit(meet)
            assert b.submit_sync(meet)[0] == waiting[0].result() == ["a", "b", "b"]

        both()
        b.submit_sync(int)  # the pools' tasks need not keep step
        both()
        for harm, mend in (lambda: 1 / 0, int), (lambda: os._exit(1), b.repair), (lambda: os._exit(1), b.restart):
            [waiting] = a.submit(meet)
            b.options(ranks=[0]).submit(harm)[0].exception()
            print(waiting.exception().__cause__)
            mend()
            both()
    """)
    lines = muster.run("drive", *roles("a=1", "b=2"), sys.executable, driver).stdout.splitlines()
    lost = 'bridge "x": lost rank 1, which is rank 0 of role b and '
    assert lines == [lost + "has been idle since its task failed"] + [lost + "exited with status 1"] * 2


@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
def test_a_task_that_outlasts_the_driver_does_not_wait_for_an_idle_pool(muster, used):
    driver = muster.script(f"""
        import os, muster
        a, b = muster.Pool(role="a"), muster.Pool(role="b")

        def meet():
            try:
                muster.bridge("x", a=None, b=None).barrier()
            except muster.RankDied as error:
                print(error)

        if {used}:
            a.submit(meet)
            b.submit_sync(meet)
        a.submit(meet)
        os._exit(0)  # as a Go program may end; Python's exit would wait for the task
    """)
    [line] = muster.run("drive", *roles("a=1", "b=1"), sys.executable, driver).lines
    assert line.endswith("which is rank 0 of role b and has no task left, as the job is ending")


def test_what_a_member_sent_before_it_ended_still_arrives(muster):
    text = """
        import array, contextlib, muster
        for step in range(3):
            group, data = muster.bridge("x", a=None, b=None), array.array("q", [step * (muster.role() == "a")])
            if muster.role() == "a":
                group.send(data, 1)
                continue
            group.recv(data, 0)
            print(*data)
            with contextlib.suppress(muster.RankDied):
                muster.store("a").wait("its end")
    """
    assert run(muster, text, *roles("a=1", "b=1")).lines == ["0", "1", "2"]


def test_the_task_after_one_that_failed_halfway_does_not_take_up_its_calls(muster):
    driver = muster.script("""
        import muster
        a, b = muster.Pool(role="a"), muster.Pool(role="b")

        def pass_on(*parts):
            group = muster.bridge("x", a=None, b=None)
            return [group.broadcast_object(1 // part) for part in parts]

        [waiting] = b.submit(pass_on, 1, 1)
        a.submit(pass_on, 1, 0)
        a.submit(lambda: muster.store().wait("heard"))  # so that it is not idle
        print(waiting.exception().__cause__)
        muster.store("a").set("heard", "")
        a.submit(pass_on, 1, -1)
        print(b.submit_sync(pass_on, 1, 1))
    """)
    lost, got = muster.run("drive", *roles("a=1", "b=1"), sys.executable, driver).stdout.splitlines()
    assert (lost, got) == ('bridge "x": lost rank 0, which is rank 0 of role a and has left the bridge', "[[1, -1]]")


def test_a_member_that_was_in_no_call_hears_that_the_bridge_has_failed(muster):
    text = """
        import contextlib, time, muster
        first = muster.bridge("x", a=None, b=None)
        first.barrier()
        if muster.role() == "a":
            with contextlib.suppress(muster.Timeout):
                first.barrier(timeout=0.01)
        while muster.bridge("x", a=None, b=None) is first:
            time.sleep(0.01)
        muster.bridge("x", a=None, b=None).barrier()
    """
    run(muster, text, *roles("a=1", "b=1"))


def test_the_reward_rises_and_goes_on_rising_when_a_generator_is_killed(muster):
    learn_through_a_kill(muster.start)
