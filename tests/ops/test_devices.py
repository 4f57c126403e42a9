"""Products on several devices. JAX fixes their number at start-up, so this runs in a process."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jquant
from jquant.cpu import library
from tests.reference import normal, random_weight, relative_error


def check_on_four_devices():
    (q, w), x = random_weight("int4", 256, 64), normal(4, 256)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")

    def by_rows(x, q):
        return jax.lax.psum(x @ q, "d")

    for product, x_spec, q_spec, y_spec in [
        (jquant.matmul, jax.P(), jax.P(None, "d"), jax.P(None, "d")),
        (jquant.matmul, jax.P("d"), jax.P(), jax.P("d")),
        (by_rows, jax.P(None, "d"), jax.P("d"), jax.P()),
    ]:
        run = jax.jit(
            jax.shard_map(product, mesh=mesh, in_specs=(x_spec, q_spec), out_specs=y_spec)
        )
        assert "jquant_matmul" in run.lower(x, q).as_text()
        assert relative_error(run(x, q), x @ w) < 2e-6

    for each, notice in (mesh, "gathers"), (jax.make_mesh((4,), ("d",)), "in XLA"):
        sharded = jax.device_put(x, jax.NamedSharding(each, jax.P("d")))
        with jax.set_mesh(each), pytest.warns(jquant.FallbackWarning, match=notice):
            assert relative_error(jax.jit(lambda x, q: x @ q)(sharded, q), x @ w) < 2e-6


@pytest.mark.skipif(library.obstacle() is not None, reason=str(library.obstacle()))
def test_shard_map_and_meshes():
    code = "from tests.ops.test_devices import check_on_four_devices as check; check()"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
