"""--framework jax, with the real package."""

import pytest

import beds
import gangs

SUM = """
    import jax

    jax.distributed.initialize()
    add = jax.pmap(lambda x: jax.lax.psum(x, "ranks"), axis_name="ranks")
    total = add(jax.numpy.array([jax.process_index() + 1.0]))
    print("result", jax.process_index(), jax.process_count(), total.item())
"""
RESULTS = ["result 0 2 3.0", "result 1 2 3.0"]


def test_initialize_needs_no_arguments(muster, python, two_ranks):
    assert two_ranks("--framework", "jax", python, muster.script(SUM)) == RESULTS


@pytest.mark.parametrize("under_mpirun", [False, True])
def test_nor_does_the_newest_need_mpi4py(muster, net, under_mpirun):
    under, ranks = net.enter("n1"), ["-n", 2]
    if under_mpirun:
        under, ranks = (
            [*under, beds.program("mpirun", "openmpi5"), "--allow-run-as-root", "--oversubscribe", *ranks],
            [],
        )
    job = muster.run("run", *ranks, "--framework", "jax", beds.python("newest"), muster.script(SUM), under=under)
    assert [line for line in job.lines if line.startswith("result")] == RESULTS


def test_a_role_on_another_machine_than_the_leaders_has_its_own_coordinator(muster, net, python):
    described = gangs.roles("a=1 true", f"b=2 {python} {muster.script(SUM)}")
    lines = gangs.finish(gangs.agents(muster, net, "run", "--framework", "jax", *described, nodes=3))
    assert [line for line in lines if line.startswith("result")] == RESULTS
