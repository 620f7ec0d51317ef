"""Gives a worker's `__main__` the functions and classes of the driver's, as they arrive with tasks.

Plain pickle, and so torch.save and multiprocessing, refer to them by their names in that module.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from muster._pool import classes

_definitions: dict[str, object] = {}


def reduce(definition: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap what a function or class was reduced to, so that loading it also defines its name."""
    if definition.__module__ != "__main__":
        return reduced
    main, path = sys.modules["__main__"], definition.__qualname__.split(".")
    named: object = main
    for name in path:
        named = getattr(named, name, None)
    if named is not definition:
        return reduced
    make, args, state, _, _, set_state = reduced
    if len(path) == 1:
        return _make_and_define, (path[0], make, args), *reduced[2:]
    if isinstance(definition, type):  # it is found through the outermost class, which must therefore cross too
        return make, args, (set_state, state, getattr(main, path[0])), None, None, _set_state_of_nested
    return reduced


def _make_and_define(name: str, make: Callable[..., object], args: tuple[Any, ...]) -> object:
    definition = make(*args)
    _define({name: definition})
    return definition


def _set_state_of_nested(cls: type, wrapped: tuple[Any, ...]) -> None:
    set_state, state, _outermost = wrapped
    set_state(cls, state)


def _define(definitions: dict[str, object]) -> None:
    if not _definitions:
        import multiprocessing

        # Each new Process copies this dict. With spawn and forkserver, the child loads it before its target.
        multiprocessing.current_process()._config["muster"] = _ForChildren()  # type: ignore[attr-defined]
    _definitions.update(definitions)
    vars(sys.modules["__main__"]).update(definitions)


class _ForChildren:
    """Carries the definitions to a child that is not forked. It cannot get them by running the driver's script again,
    as the driver's own child would, because that script need not have a `__main__` guard."""

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        try:
            _Pickler(file).dump(_definitions)
        except Exception:  # a task has put something there that cannot be pickled; the child may need none of them
            return _ForChildren, ()
        return _define_in_child, (file.getvalue(),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        return classes.reduce(obj, super().reducer_override(obj))


def _define_in_child(pickled: bytes) -> _ForChildren:
    _define(pickle.loads(pickled))
    return _ForChildren()
