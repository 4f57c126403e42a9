"""What the GPU kernels can serve. Answering imports none of them."""

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

from jquant.array.quant_array import QuantArray, matrix_size, parts
from jquant.formats.scheme import tile_sizes
from jquant.formats.spec import GRIDS
from pallas_kernels.tiles import Card

# With no card at hand, Mosaic GPU lowers for Hopper.
_ASSUMED = Card("NVIDIA H100 80GB HBM3", (9, 0), 132)


def card() -> Card:
    """The card that a program lowered now is for: the default device, as Mosaic GPU has it."""
    device = get_default_device()
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:
        return _ASSUMED
    return Card(device.device_kind, (int(major), int(minor)), device.core_count)


def can_run() -> bool:
    """Whether that card is in this machine, and not just a target to compile for."""
    return jax.default_backend() == "gpu" and get_default_device() in jax.local_devices()


def unavailable() -> str | None:
    """Why no kernel can be used, whatever the weight."""
    if jax.__version_info__ < (0, 11, 2):
        return (
            f"the GPU kernels need jax 0.11.2 or later, not {jax.__version__}; install "
            "jquant[cuda12] or jquant[cuda13] on Python 3.12 or later"
        )
    if (found := card()).capability < (8, 0):
        return f"the GPU kernels need Ampere or a later card, not the {found.name}"
    return None


def failure_message(failure: str) -> str:
    """Why a kernel that failed its check is not used."""
    return (
        f"on the {card().name}, the kernel {failure}; please report this with the output of "
        "`make gpu-check`"
    )


def is_symbolic(shape: tuple[int, ...]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def narrowed(dtype: jnp.dtype) -> jnp.dtype:
    """The type in which a kernel multiplies activations of this type."""
    return jnp.dtype(jnp.bfloat16) if dtype == jnp.float32 else dtype


def unsupported_reason(q: QuantArray, dtype: jnp.dtype, fast: bool) -> str | None:
    """Why no kernel multiplies activations of this type, which it may round if `fast`."""
    if q.spec.layout != "panels":
        return f"the GPU kernels do not read the layout {q.spec.layout!r}; call jquant.relayout"
    if dtype != narrowed(dtype) and not fast:
        return (
            "the GPU kernels compute in bfloat16 or float16, and this product is float32; pass "
            "dtype=jnp.bfloat16 or precision='fast' to the layer, or cast both x and the weight "
            "with astype"
        )
    row, (inputs, outputs) = q.scheme.row, matrix_size(q)
    if row.kind == "table" and row.bits > 4:
        return "the GPU kernels look up tables of at most 16 values"
    for name in parts(q).keys() & GRIDS:
        group, _ = tile_sizes(q.spec.tile(name), inputs, outputs)
        if group % 16 and group < inputs:
            return f"the GPU kernels need groups that are a multiple of 16, not {group}"
    return None
