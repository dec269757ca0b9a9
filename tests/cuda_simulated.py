"""Run with NUMBA_ENABLE_CUDASIM=1: the fused kernel against the CPU kernel, on the named cases."""

import sys

from cuda_cases import assert_fused_follows_cpu
from cuda_stand_ins import simulate

from torchonline.engines.compiled.cuda import launch

if __name__ == "__main__":
    launch.launch = simulate
    for name in sys.argv[1:]:
        assert_fused_follows_cpu(name, "cpu", replicas=3, examples=8 if name == "large" else 40)
        print(name)
