"""The warm parent: plan.py finds what to import, preload.py imports it, and serve.py forks the ranks."""

import sys

if sys.version_info < (3, 10) or sys.implementation.name != "cpython":
    raise RuntimeError("it needs CPython 3.10 or later")
