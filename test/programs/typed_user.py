"""A user's program, for mypy --strict. That fails an `ignore` that is not needed, so each marks an error it finds."""

from collections.abc import Iterator
from concurrent.futures import Future

from typing_extensions import assert_type

import muster


def scale(x: int, by: float = 1) -> float:
    return x * by


def words(text: str) -> Iterator[str]:
    yield from text.split()


def drive() -> None:
    with muster.Pool(4) as pool:
        assert_type(pool.submit_sync(scale, 1, by=2), list[float])
        assert_type(pool.submit(scale, 1), list[Future[float]])
        assert_type(pool.options(ranks=[0], timeout=5).scatter(scale, [1], by=2), list[float])
        assert_type(pool.stream(words, "a b"), muster.Stream[str])
        assert_type(next(pool.stream(words, "a b")), tuple[int, str])
        assert_type(pool.submit_sync(lambda: muster.rank()), list[int])
        pool.submit_sync(scale, "1")  # type: ignore[arg-type]
        pool.scatter(scale, ["1"])  # type: ignore[misc]


def work() -> None:
    try:
        tp = muster.mesh(pp=2, tp=2)["tp"]
        assert_type(tp.all_gather_object("host"), list[str])
        assert_type(tp.split("half", tp.rank % 2), muster.Group | None)
        tp.all_reduce(bytearray(4), op="mean")  # type: ignore[arg-type]
        muster.wrold()  # type: ignore[attr-defined]
    except muster.Timeout as error:
        assert_type(error.ranks, list[int])
