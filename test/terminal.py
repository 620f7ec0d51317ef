"""A real terminal, with a shell that has job control."""

import contextlib
import os
import re
import subprocess
import threading

import beds
from harness import eventually


class Terminal:
    def __init__(self, muster, env=None):
        self._keyboard, tty = os.openpty()
        self._seen = bytearray()
        self._read = 0
        env = {"PS1": "prompt$ ", "TERM": "xterm", "NO_COLOR": "", "HISTFILE": os.devnull} | (env or {})
        shell = [beds.program("setsid"), "--ctty", "bash", "--norc", "--noediting", "-i"]
        muster.spawn(*shell, stdin=tty, stdout=tty, stderr=subprocess.STDOUT, env=env)
        os.close(tty)
        threading.Thread(target=self._watch, daemon=True).start()
        self.expect(r"prompt\$ ")

    def _watch(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._keyboard, 4096):
                self._seen += data

    @property
    def text(self):
        return self._seen.decode(errors="replace")

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, pattern):
        """Wait for a match after the previous one."""
        try:
            match = eventually(lambda: re.compile(pattern).search(self.text, self._read), repr(pattern))
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.text}") from None
        self._read = match.end()
        return match

    def status(self):
        """Wait for the command to end, and return its exit status."""
        self.expect(r"prompt\$ ")
        self.type("echo status=$?\n")
        return int(self.expect(r"status=(\d+)\r\nprompt\$ ")[1])
