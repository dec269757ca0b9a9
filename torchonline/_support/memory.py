"""How much more memory this process may take, and which limit decides that."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
# For cgroup v2 and v1: the limit's file, the usage's file, and the prefix of keys in memory.stat.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# Slurm gives megabytes for the node, or for each of its CPUs or GPUs.
_SLURM_VARIABLES = [
    ("SLURM_MEM_PER_NODE",),
    ("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"),
    ("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"),
]

_Limit = tuple[int, int, str]  # its bytes, the bytes in use, and its name


def free_memory() -> tuple[int, str]:
    """The bytes left under the tightest limit, and a phrase that names it ("" for the machine)."""
    options = [(psutil.virtual_memory().available, "")]
    for size, used, name in (*_process_limits(), *_cgroup_limits(), *_slurm_limits()):
        options.append((max(0, size - used), f" under {name} of {size / 2**30:,.1f} GiB"))
    return min(options)


def _process_limits() -> Iterator[_Limit]:
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken, name in (
            (psutil.RLIMIT_AS, used.vms, "the address-space limit (ulimit -v)"),
            (psutil.RLIMIT_DATA, used.data, "the data limit (ulimit -d)"),
        ):
            if (size := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield size, taken, name


def _cgroup_limits() -> Iterator[_Limit]:
    for folder, kind in _cgroup_folders():
        limit_file, usage_file, prefix = _CGROUP_FILES[kind]
        with suppress(OSError, ValueError):  # a group without a limit has no file, or "max" in it
            size, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            lines = (folder / "memory.stat").read_text().splitlines()
            stat = {key: int(value) for key, value in map(str.split, lines)}
            # The usage includes cached files, which the system gives up on demand.
            cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            # v1 also reports the limit of parents that a container cannot see.
            size = min(size, stat.get("hierarchical_memory_limit", size))
            yield size, used - cached, "the container's or job's limit (cgroup)"


def _cgroup_folders() -> Iterator[tuple[Path, str]]:
    """The folders of this process's control groups and their parents, each with its version."""
    with suppress(OSError):  # only Linux has these files
        groups = {}
        for line in os.fsdecode((_PROCESS / "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
        for line in os.fsdecode((_PROCESS / "mountinfo").read_bytes()).splitlines():
            place, _, system = line.partition(" - ")
            (root, mounted_at), kind = place.split(" ")[3:5], system.split(" ")[0]
            # A container mounts only its own part of the tree, from `root` down.
            if kind in groups and groups[kind].is_relative_to(root):
                own = groups[kind].relative_to(root)
                yield from ((Path(mounted_at, part), kind) for part in (own, *own.parents))


def _slurm_limits() -> Iterator[_Limit]:
    """Slurm's limits, which some clusters enforce by watching the job and not by a cgroup."""
    for names in _SLURM_VARIABLES:
        size = 2**20
        for name in names:
            value = os.environ.get(name, "")
            size *= int(value) if value.isdecimal() else 0
        if size:  # --mem=0 asks for the whole node
            yield size, psutil.Process().memory_info().rss, "the Slurm job's limit"
