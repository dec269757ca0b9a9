import argparse
import importlib
import os

import torch

from torchonline.compiler import cpu

PARTS = (
    "throughput",
    "features",
    "adaptive",
    "scaling",
    "latency",
    "theory_speed",
    "analysis",
    "steady_states",
    "structured",
    "sets",
    "heads",
    "measuring",
    "sweep_scaling",
    "two_cores",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parts, threads = parser.parse_args().only, torch.get_num_threads()
    name, features = cpu.processor()
    vectors = next((kind for kind in ("avx512f", "avx2") if f"+{kind}" in features), "as named")
    print(f"{name} ({vectors}), {os.cpu_count()} cores, torch {torch.__version__}")
    for part in parts:
        print(f"\n## {part.replace('_', ' ')}\n", flush=True)
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        importlib.import_module(f"{__package__}.{part}").main()
