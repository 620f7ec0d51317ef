"""The README's code blocks, so that the tests run what a new user would copy."""

import re
import shutil

from harness import REPOSITORY

BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", (REPOSITORY / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def blocks(language):
    return [text for kind, text in BLOCKS if kind == language]


INSTALL, SET_UP = (block.splitlines() for block in blocks("sh"))  # test_packaging.py runs these
PROGRAMS = blocks("python")
# Each command of a console block, and the lines that the README shows under it.
RECIPES = {
    command: shown.splitlines()
    for block in blocks("console")
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
}
[DDP] = (command for command in RECIPES if "ddp_digits" in command)  # test_torch.py runs it, beside torchrun
[RECOVERY] = (command for command in RECIPES if "ddp_recover" in command)
STUCK = [command for command in RECIPES if re.search("stuck.py|grep waited", command)]  # a job, and a look at it


def steady(lines):
    """Without what differs from run to run: hosts, pids, times, folders and floating-point figures."""
    return [re.sub(r'\(\S+, pid \d+\)|pid \d+|after \S+|(?<=File ").*/|\d+\.\d+(e-\d+)?', "_", line) for line in lines]


def copy_checkout(folder):
    """Fills a folder with the source as it is now, without what was built from it."""
    built = [pattern.strip("/").rpartition("/")[2] for pattern in (REPOSITORY / ".gitignore").read_text().split()]
    shutil.copytree(REPOSITORY, folder, ignore=shutil.ignore_patterns(".git", *built), dirs_exist_ok=True)
