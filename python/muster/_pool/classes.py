"""Classes that cross by value, such as those of the driver's script.

cloudpickle sets all the attributes of such a class each time that it arrives. Here each process has its own, as with
a class from a module, except that a worker takes over those that the driver has changed since it last sent the class.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

_KEPT_PER_NAME = 16


class _Record:
    """What this process knows of a class that it has sent or received."""

    def __init__(self, token: bytes, complete: bool) -> None:
        self.token = token  # names the class in every process
        self.complete = complete  # whether it has its attributes yet
        self.fingerprints: dict[str, int] | None = None  # of the driver's attributes, when they last came
        self.methods: dict[str, int] = {}  # the ids of the methods that came from the driver


_records: weakref.WeakKeyDictionary[type, _Record] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
# A worker keeps classes alive between tasks. Each redefinition and each run of a driver brings a new one, so only
# the latest of each name are kept.
_kept: dict[str, list[type]] = {}


def is_by_value(reduced: Any) -> bool:
    """Whether cloudpickle sends the definition of a class or function. Only those have a setter of their state."""
    return reduced is not NotImplemented and len(reduced) == 6


def reduce(cls: object, reduced: Any, fingerprint: Callable[[object], int] | None = None) -> Any:
    """Wrap what cloudpickle has reduced an object to, if that is a class by value. A driver gives `fingerprint`."""
    if not (is_by_value(reduced) and isinstance(cls, type)):
        return reduced
    make, args, (attributes, slots), _, _, set_state = reduced
    record = _records.setdefault(cls, _Record(os.urandom(16), complete=True))
    _by_token[record.token] = cls
    fingerprints = None
    if fingerprint:
        fingerprints = {
            name: id(value) if _is_method(value) else fingerprint(value) for name, value in attributes.items()
        }
    state = set_state, attributes, slots, fingerprints
    return _find_or_make, (record.token, cls.__qualname__, make, args), state, None, None, _update


def _is_method(value: object) -> bool:
    return hasattr(type(value), "__get__")


def _find_or_make(token: bytes, qualname: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    """cloudpickle would make a known class again and discard it, which its bases' `__init_subclass__` would see."""
    cls = _by_token.get(token)
    if cls is None:
        cls = make(*args)
        cls.__qualname__ = qualname  # cloudpickle drops it, and pickle finds a nested class by it
        _records.setdefault(cls, _Record(token, complete=False))
        _by_token[token] = cls
    return cls


def _update(cls: type, state: tuple[Any, ...]) -> None:
    set_state, attributes, slots, fingerprints = state
    record = _records[cls]
    if record.complete:
        attributes = _changes(cls, record, attributes, fingerprints)
    set_state(cls, (attributes, slots))
    record.complete = True
    if fingerprints is None:
        return
    for name in (record.fingerprints or {}).keys() - fingerprints.keys():
        if name in vars(cls):
            delattr(cls, name)
    record.methods.update((name, id(value)) for name, value in attributes.items() if _is_method(value))
    record.fingerprints = fingerprints
    others = [other for other in _kept.get(cls.__qualname__, ()) if other is not cls]
    _kept[cls.__qualname__] = [*others, cls][-_KEPT_PER_NAME:]


def _changes(cls: type, record: _Record, attributes: dict[str, Any], new: dict[str, int] | None) -> dict[str, Any]:
    """The attributes to set on a class that is here already.

    A method is set again unless a task has replaced it, because it brings the driver's globals as they are now.
    """
    old = record.fingerprints
    if new is None or old is None:  # it comes back to the process that defined it
        return {}
    return {
        name: value
        for name, value in attributes.items()
        if new[name] != old.get(name) or record.methods.get(name) == id(vars(cls).get(name))
    }
