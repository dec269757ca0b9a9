"""Why `make gpu-check` cannot run on a machine, and the report that it ends with."""

import importlib.metadata
import platform
import subprocess

import torch

import torchonline as to
from torchonline._support.arguments import least_driver, why_no_cuda
from torchonline.compiler.cuda import why_not_installed

PACKAGES = ("llvmlite", "cuda-bindings", "cuda-pathfinder", "nvidia-nvvm")


def from_nvidia_smi(field):
    """Its answer for the first card, or None. It answers even where torch cannot use the card."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0] or None


def why_not_ready():
    if torch.cuda.is_available():
        return why_not_installed()
    driver = from_nvidia_smi("driver_version")
    if torch.version.cuda and driver and int(driver.partition(".")[0]) < least_driver():
        return (
            f"the driver {driver} is older than {least_driver()}, which torch's build for CUDA "
            f"{torch.version.cuda} needs. Update it, or install another build: see docs/gpu.md."
        )
    return f"CUDA is not available: {why_no_cuda()}"


def version_of(package):
    found = importlib.metadata.distributions(name=package)
    return next((f"{package} {own.version}" for own in found), f"no {package}")


def report(outcome, speeds):
    """The lines to paste into a bug report."""
    has_card = torch.cuda.is_available()
    card = torch.cuda.get_device_name() if has_card else from_nvidia_smi("name")
    return [
        "--- make gpu-check ---",
        f"card:     {card or 'none found'}",
        f"driver:   {from_nvidia_smi('driver_version') or 'none found'}",
        f"system:   Python {platform.python_version()} on {platform.platform()}",
        f"versions: torchonline {to.__version__}, torch {torch.__version__} "
        f"(CUDA {torch.version.cuda}), {', '.join(map(version_of, PACKAGES))}",
        f"tests:    {outcome}",
        f"speeds:   {speeds[0]}",
        *speeds[1:],
    ]
