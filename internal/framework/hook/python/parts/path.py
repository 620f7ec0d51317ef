"""Takes the hook out of a PYTHONPATH that a script has added to."""

import os
import sys


def restore(path: str, folder: str) -> None:
    entries, at = path.split(":"), sys.path.index(folder)
    os.environ["PYTHONPATH"] = ":".join("" if entry == folder + "/" else entry for entry in entries if entry != folder)
    # There was no path, and the script has written $PYTHONPATH:more. The empty entry would have meant this folder.
    if folder + "/" in entries and os.getcwd() not in sys.path[:at]:
        sys.path[at:] = [os.getcwd()] + [entry for entry in sys.path[at:] if entry != os.getcwd()]
