import argparse
import importlib
import os
import time

import torch

from torchonline.compiler import cpu

PARTS = (
    "throughput",
    "scaling",
    "features",
    "adaptive",
    "structured",
    "sets",
    "heads",
    "measuring",
    "latency",
    "theory_speed",
    "analysis",
    "steady_states",
    "sweeps",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parts, threads = parser.parse_args().only, torch.get_num_threads()
    name, features = cpu.processor()
    vectors = next((kind for kind in ("avx512f", "avx2") if f"+{kind}" in features), "as named")
    print(f"{name} ({vectors}), {os.cpu_count()} cores, torch {torch.__version__}")
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        began = time.perf_counter()
        importlib.import_module(f"{__package__}.{part}").main()
        print(f"\n({time.perf_counter() - began:.0f} s)")
