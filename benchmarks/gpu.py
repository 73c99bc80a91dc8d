"""Times the GPU path on random weights: `python -m benchmarks.gpu [--tiny] [part ...]`.

Random weights show cost, never acceptance. benchmarks/gpu.sh builds and tests, then runs this.
"""

import argparse
import functools
import json
import os
import sys
import traceback
from pathlib import Path

import jax

from benchmarks import gpu_kernels, gpu_rollouts, gpu_step
from jax_spec import kernels

# Each yields named measurements, which are made only when called.
PARTS = {
    "kernels": gpu_kernels.measurements,
    "step": gpu_step.measurements,
    "rollouts": gpu_rollouts.measurements,
}
RIVALS = {"cudnn": gpu_kernels.rivals, "dense": gpu_rollouts.rivals}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS, *RIVALS], help="of %(default)s")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try this on a CPU")
    parser.add_argument("--experimental", action="store_true", help="use all the CUDA kernels")
    parser.add_argument("--output", type=Path, default=os.devnull, help="append JSON lines here")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - {*PARTS, *RIVALS}:
        parser.error(f"there is no part called {min(unknown)}")
    if not flags.tiny and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU; --tiny runs without one")
    if flags.tiny:  # nearly all of its time goes into compiling
        jax.config.update("jax_disable_most_optimizations", True)

    parts = PARTS | RIVALS  # an Engine takes the choice of kernels as an option of its own
    parts["rollouts"] = functools.partial(parts["rollouts"], experimental=flags.experimental)
    failed, ours = False, "experimental" if flags.experimental else "default"
    with kernels.as_accelerator(), kernels.experimental(flags.experimental):
        for part in flags.parts:
            for name, measure in parts[part](flags.tiny):
                record = {"name": name, "system": ours if part in PARTS else part}
                try:
                    record |= {key: float(f"{x:.4g}") for key, x in measure().items()}
                except Exception as error:  # a GPU's time is too scarce to lose the rest
                    traceback.print_exc()
                    record["error"], failed = repr(error)[:300], True
                record |= {"device": jax.devices()[0].device_kind, "tiny": flags.tiny}
                print(line := json.dumps(record), flush=True)
                with flags.output.open("a") as file:
                    print(line, file=file)
    return failed


if __name__ == "__main__":
    sys.exit(main())
