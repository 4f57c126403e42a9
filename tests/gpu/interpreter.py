"""Runs whole programs on the CPU as they would run on a card, with the kernels interpreted."""

import collections
import contextlib
import functools
import os
from unittest import mock

import jax

from jquant.array.ops.gpu import primitive, support
from jquant.models.generation import batching
from pallas_kernels.tiles import Card

# The interpreter blocks one of XLA's threads for each warpgroup, and a small machine has too few.
# XLA reads this when it starts.
if jax.__version_info__ >= (0, 11, 2):
    os.environ.setdefault("PJRT_NPROC", "8")

HOPPER, AMPERE = (Card("The interpreter", capability, 4, True) for capability in [(9, 0), (8, 0)])


@contextlib.contextmanager
def as_a_card(card=HOPPER):
    """Gives a count of the kernels that are traced, by name."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    traced, launch = collections.Counter(), plgpu.kernel

    def counted(body, **options):
        traced[body.__name__] += 1
        return launch(body, **options)

    def on_cuda(*args, default, cuda=None, **others):
        return (cuda or default)(*args)

    # The interpreter has effects that the program around it could not carry.
    def in_a_callback(op, *args):
        leaves, tree = jax.tree.flatten(args)
        kernel = jitted(op, tree, *map(jax.typeof, leaves))
        return jax.pure_callback(kernel, jax.eval_shape(op.definition, *args), *args)

    @functools.cache
    def jitted(op, tree, *types):
        return jax.jit(op.choose(None, *tree.unflatten(types)))

    jax.clear_caches()
    with (
        mock.patch.object(plgpu, "kernel", counted),
        mock.patch.object(jax.lax, "platform_dependent", on_cuda),
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(primitive, "call", in_a_callback),
        mock.patch.object(support, "card", return_value=card),
        mock.patch.object(support, "can_run", return_value=False),
        mock.patch.object(batching, "_DEFAULT_CHUNK", 16),  # Each row of padding costs time.
    ):
        try:
            yield traced
        finally:
            jax.clear_caches()
