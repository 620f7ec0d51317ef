"""Stand-ins for the kernel's files, in a mount namespace."""

import shlex
from pathlib import Path

from beds import unshare


def with_files(files):
    """A command under which /dev has more files, and some of the kernel's folders hold only these."""
    root = Path("root").absolute()
    (root / "dev/real").mkdir(parents=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    for name in "null", "urandom", "shm", "fd":
        (root / "dev" / name).symlink_to(f"real/{name}")
    mounts = [f"mount --rbind /dev {shlex.quote(str(root))}/dev/real"]
    for folder in "proc/driver", "sys/bus/pci/devices", "sys/devices/system", "dev":
        if (root / folder).exists():
            mounts.append(f"mount --rbind {shlex.quote(str(root / folder))} /{folder}")
    return [unshare(), "--mount", "sh", "-ec", "; ".join([*mounts, 'exec "$@"']), "sh"]


def in_oom_group(folder, limit):
    """A command under which the cgroup seems to have memory.oom.group, and these files in `folder`."""
    folder.mkdir()
    for name, text in {"memory.oom.group": 1, "memory.max": limit, "memory.stat": "anon 0", "cgroup": "0::/"}.items():
        (folder / name).write_text(f"{text}\n")
    mounts = 'mount -t cgroup2 none "$0.mount"; mount --bind "$0" "$0.mount"; mount --bind "$0/cgroup" /proc/$$/cgroup'
    Path(f"{folder}.mount").mkdir()
    return [unshare(), "--mount", "sh", "-ec", f'{mounts}; exec "$@"', folder]
