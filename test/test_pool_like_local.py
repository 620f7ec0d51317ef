"""A task behaves like the same call made locally. The drivers are scripts, since their `__main__` is what matters."""

import os
import sys
import textwrap

import pytest

import beds
import muster as m
from harness import eventually


def drive(muster, text, python=sys.executable, before=()):
    script = muster.script("import muster\n" + textwrap.dedent(text))
    assert muster.spawn(*before, python, script).wait().stderr == ""


def test_each_side_keeps_its_class_attributes(muster):
    drive(
        muster,
        """
        import dataclasses, enum, gc

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Model:
            colour: Colour = Colour.RED
            calls = 0
            seen = []

            def __init_subclass__(cls):
                cls.seen.append(cls)

            def scale(self):
                return SCALE

        def count(model):
            Model.calls += 1
            Model.seen.append(None)
            return Model.calls, len(Model.seen), model

        SCALE = 1
        pool = muster.Pool(1)
        def call(*task):
            return pool.submit_sync(*task)[0]

        for expected in 1, 2, 3:
            assert call(count, Model()) == (expected, expected, Model())
            call(gc.collect)
        assert (Model.calls, Model.seen) == (0, [])

        # What the driver changes is delivered, and nothing else.
        Model.seen += [7] * 10
        assert call(count, Model())[:2] == (4, 11)
        Model.calls, Model.added, SCALE = 100, "new", 2
        assert call(count, Model())[:2] == (101, 12)
        assert call(lambda: (Model.added, Model().scale())) == ("new", 2)
        del Model.added
        assert not call(hasattr, Model, "added")
        call(setattr, Model, "scale", lambda self: "patched")
        assert call(lambda: Model().scale()) == "patched" and Model().scale() == 2

        class Derived(Model):
            pass

        assert [call(lambda: Model.seen[10:] == [Derived]) for _ in range(3)] == [True] * 3
        assert call(lambda: Derived) is Derived and Model.seen[10:] == [Derived]

        class Model:
            calls, seen = 50, []

        assert call(count, None) == (51, 1, None)
        """,
    )


@pytest.mark.parametrize("served", [False, True])
def test_plain_pickle_finds_the_drivers_definitions(muster, served):
    script = muster.script("""
        import multiprocessing, pickle, muster

        class Config:
            class Inner:
                rate = 3

        def set_up(factor):
            global FACTOR
            FACTOR = factor

        def main(inner):
            return FACTOR * inner.rate, inner

        def task(method):
            function, inner = pickle.loads(pickle.dumps((main, muster.state["inner"])))
            with multiprocessing.get_context(method).Pool(1, set_up, (2,)) as children:
                return children.apply(function, (inner,))

        with muster.Pool(1) as pool:
            pool.submit_sync(lambda inner: muster.state.update(inner=inner), Config.Inner())
            for method in "fork", "spawn", "forkserver":
                [(product, inner)] = pool.submit_sync(task, method)
                assert product == 6 and type(inner) is Config.Inner
    """)
    if not served:
        muster.spawn(sys.executable, script).wait()
        return
    muster.start("serve", "--name", "warm", sys.executable, "-m", "muster.worker")
    eventually(lambda: "warm" in muster.run("ps").stdout)
    muster.spawn(sys.executable, muster.script(script.read_text().replace("Pool(1) as", "Pool(job='warm') as"))).wait()


def test_a_view_costs_its_own_size(muster):
    drive(
        muster,
        """
        import io, numpy as np, torch

        class Tagged(torch.Tensor):
            pass

        def views():
            big = torch.arange(1 << 22, dtype=torch.float32)
            noted = big[7:9]
            noted.note = "kept"
            parameter = torch.nn.Parameter(big[:4])
            tracked = [big[:n].requires_grad_() for n in (3, 1 << 15)]
            return [big[5], big[5:9], big[:: 1 << 20], noted, parameter, big[:3].as_subclass(Tagged), *tracked]

        def check(tensors):
            for got, sent in zip(tensors, views(), strict=True):
                assert torch.equal(got, sent) and got.untyped_storage().nbytes() == 4 * sent.numel()
                assert (type(got), got.requires_grad, vars(got)) == (type(sent), sent.requires_grad, vars(sent))
            torch.save(tensors, io.BytesIO())

        with muster.Pool(1) as pool:
            pool.submit_sync(check, views())
            check(*pool.submit_sync(views))
            Tagged.count = torch.zeros(1 << 20)[:1]
            assert [pool.submit_sync(lambda: Tagged.count.add_(1).item())[0] for _ in range(3)] == [1, 2, 3]
            others = [torch.eye(3).to_sparse(), torch.empty(1 << 20, device="meta")[:2], torch.nn.LazyLinear(2)]
            assert repr(pool.submit_sync(list, others)[0]) == repr(others)
            huge = np.broadcast_to(np.arange(4), (1 << 40, 4))  # no machine could send all of it
            assert pool.submit_sync(lambda view: view[1:], huge[:2, ::2])[0].tolist() == [[0, 2]]
        """,
        beds.python("torch"),
    )


def test_a_tasks_folder_and_path_end_with_it(muster):
    def wander():
        place = os.getcwd(), list(sys.path)
        os.chdir("/")
        sys.path.insert(0, "/elsewhere")
        return place

    with m.Pool(1) as pool:
        assert pool.submit_sync(wander) == pool.submit_sync(wander) == [(os.getcwd(), sys.path)]
        pool.submit_sync(os.chdir, "/")
        assert pool.submit_sync(os.getcwd) == [os.getcwd()]


def test_descriptors_limit_neither_tasks_nor_results_nor_items(muster):
    drive(
        muster,
        """
        import contextlib, os, time

        def wait():
            while not os.path.exists("go"):
                time.sleep(0.01)

        data = os.urandom(300_000)
        with muster.Pool(2) as pool, muster.Pool(job=repr(pool).split()[-1][:-1]) as other:
            pool.options(ranks=[0]).submit(wait)
            futures = [f for _ in range(200) for driver in (pool, other) for f in driver.submit(bytes, data)]
            open("go", "w").close()
            assert all(future.result() == data for future in futures)

            stream = pool.stream(lambda: [data] * 200)
            next(stream), pool.submit_sync(int)
            assert [item == data for _, item in stream] == [True] * 399

            files = []
            with contextlib.suppress(OSError):
                while True:
                    files.append(open("go"))
            assert pool.submit_sync(len, data) == [len(data)] * 2
            try:
                pool.submit_sync(bytes, len(data))
            except muster.Error as error:
                assert "ulimit -n" in str(error)
            files.clear()
            assert pool.submit_sync(bytes, data) == [data] * 2
        """,
        before=["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"],
    )


def test_an_error_of_any_length_keeps_its_type_and_first_line(muster):
    def fail():
        raise LookupError("no such shard\n" + "x" * 1_000_000) from ValueError("y" * 1_000_000)

    with m.Pool(1) as pool, pytest.raises(m.TaskError, match=r"(?s)in fail\n.*LookupError: no such shard\n") as caught:
        pool.submit_sync(fail)
    assert len(str(caught.value)) < 70_000 and isinstance(caught.value.__cause__, LookupError)
