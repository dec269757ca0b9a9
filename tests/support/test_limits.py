"""Input that is too large is refused, against whichever limit binds the process."""

import sys

import pytest
import torch
from problems import run_python

import torchonline as to
from torchonline._support import arguments, memory

GIB = 2**30
CPU = torch.device("cpu")

CAPPED = """
import itertools, resource
import numpy as np, torch, torchonline as to

def build(a=0, b=0):
    return to.Trainer(to.Student(10), to.Teacher(10), to.Hebbian(1.0))

def refusal(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (MemoryError, ValueError) as error:
        return str(error)

trainer = build()
modules = trainer.student, trainer.teacher, trainer.rule
resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30, resource.RLIM_INFINITY))
print(refusal(trainer.fit, 1, times=10**8))
resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, resource.RLIM_INFINITY))
for times in (10**8, 10**30, range(10**9), range(10**30), torch.ones(1).expand(10**9)):
    print(refusal(trainer.fit, 1e9, times=times))
    print(refusal(to.sweep, build, {"a": [1]}, t_max=1e9, times=times))
print(refusal(to.theory.solve, *modules, range(10**9)))
print(refusal(to.EnsembleTeachers, trainer.teacher, 2, [range(10**9)]))
print(refusal(to.sweep, build, {"a": range(10**4)}, t_max=1, times=10**5))
print("grids")
for grid in (
    {"a": range(10**4), "b": np.arange(10**4)},
    {"a": range(10**30)},
    {"a": torch.ones(1).expand(10**9)},
    {"a": itertools.count()},
    {"a": range(10**3), "b": itertools.cycle([1, 2])},
):
    print(refusal(to.sweep, build, grid, t_max=1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
def test_huge_times_and_grids_are_refused_under_a_cap():
    sizes, grids = map(str.splitlines, run_python(CAPPED, timeout=300).split("grids\n"))
    assert len(sizes) == 14 and all("GiB is free" in line for line in sizes), sizes
    if memory.free_memory()[0] > 9 * GIB:  # or else the machine is the tighter limit
        assert "(ulimit -d) of 8.0 GiB" in sizes[0]
        assert all("(ulimit -v) of 8.0 GiB" in line for line in sizes[1:])
    assert len(grids) == 5 and all("the limit is 1,000,000" in line for line in grids), grids


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files of a Linux with 1 TiB free. `{}` in them stands for its root."""
    roomy = memory.psutil.virtual_memory()._replace(available=2**40)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: roomy)
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_process_limits", tuple)
    for names in memory._SLURM_VARIABLES:
        monkeypatch.delenv(names[0], raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".format(tmp_path))

    return write


def v2(folder, limit):
    """3 GiB in use, of which 2 are cached files."""
    stat = f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}"
    files = {"max": limit, "current": 3 * GIB, "stat": stat}
    return {f"{folder}/memory.{name}": content for name, content in files.items()}


def v1(folder, limit, inherited=2**63):
    stat = f"inactive_file 0\ntotal_inactive_file {2 * GIB}\nhierarchical_memory_limit {inherited}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 3 * GIB, "stat": stat}
    return {f"{folder}/memory.{name}": content for name, content in files.items()}


V2 = "21 1 8:1 / / rw - ext4 /dev/sda rw\n30 21 0:26 / {}/fs rw shared:4 - cgroup2 cgroup2 rw"
V1 = "40 36 0:36 /docker/1 {}/fs rw - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        ("0::/", V2, v2("fs", 4 * GIB)),
        ("0::/job/step", V2, v2("fs/job", 4 * GIB) | v2("fs/job/step", "max")),
        ("0::/job/step", V2, v2("fs/job", 9 * GIB) | v2("fs/job/step", 4 * GIB)),
        ("5:cpu:/\n4:memory:/docker/1\n0::/", V1, v1("fs", 4 * GIB)),
        ("4:cpu,memory:/docker/1/a", V1, v1("fs", 4 * GIB) | v1("fs/a", 2**63)),
        ("4:memory:/docker/1", V1, v1("fs", 2**63, inherited=4 * GIB)),
    ],
    ids=["v2", "v2 parent", "v2 own", "v1", "v1 parent", "v1 hidden parent"],
)
def test_a_cgroup_limits_memory(groups, mounts, files, system):
    system({"cgroup": groups, "mountinfo": mounts} | files)
    arguments.fits_in_memory("It", 3 * GIB, CPU, "shrink it")
    with pytest.raises(MemoryError, match=r"3.0 GiB is free under .*cgroup\) of 4.0 GiB; shrink"):
        arguments.fits_in_memory("It", 3 * GIB + 1, CPU, "shrink it")


@pytest.mark.parametrize(
    "variables",
    [
        {"MEM_PER_NODE": "16384"},
        {"MEM_PER_CPU": "4096", "CPUS_ON_NODE": "4"},
        {"MEM_PER_GPU": "8192", "GPUS_ON_NODE": "2"},
    ],
)
def test_a_slurm_job_limits_memory(variables, system, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # all of it
    assert memory.free_memory() == (2**40, "")
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(MemoryError, match=r"the Slurm job's limit of 16\.0 GiB"):
        to.Teacher(10**10)


@pytest.mark.parametrize(
    ("build", "said", "unsaid"),
    [(None, "install a CUDA build", "driver"), ("12.8", "CUDA 12.8.*driver", "install")],
)
def test_advice_on_cuda_fits_the_installed_torch(build, said, unsaid, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(ValueError, match=said) as info:
        to.Teacher(10, device="cuda")
    assert unsaid not in str(info.value)
