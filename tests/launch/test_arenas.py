import os
import platform
import subprocess
import sys

import pytest

# Each step has a temporary of 32,768 pages. It prints the page faults of the median step.
STEPS = """
import resource, statistics, sys
from launch import cli, specjax_verbs

def train(*_):
    import jax, jax.numpy as jnp
    from specjax.ops.allocator import reusing_memory

    step = jax.jit(lambda x: (jnp.tanh(x @ x.T[:, :4096]) @ x[:4096]).sum())
    x, faults = jnp.ones((8192, 8)), []
    with reusing_memory():
        for _ in range(9):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            step(x).block_until_ready()
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    print(statistics.median(faults))

cli.main = train
specjax_verbs.main()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has arenas.")
def test_a_step_with_large_temporaries_touches_no_new_pages():
    variables = {name: own for name, own in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    command = [sys.executable, "-c", STEPS, "train"]
    assert int(subprocess.check_output(command, env=variables, text=True)) < 1000
