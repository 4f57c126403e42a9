"""`jax.export` for functions of packed weights, whose programs call jquant's CPU kernels."""

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax

import jquant.models.network.cache  # noqa: F401  Registers the types that an export may hold.
from jquant.array.ops import cpu
from jquant.cpu import library

__all__ = ["deserialize", "export"]


def export(
    function: Any,
    *,
    platforms: Sequence[str] | None = None,
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (),
) -> Callable[..., jax.export.Exported]:
    """As `jax.export.export`, but the program may call the CPU kernels.

    Args:
        function: The result of `jax.jit`. It may take and return packed weights and KV caches.
        platforms: Those to export for, such as `["cpu"]`. By default, JAX's default one.
        disabled_checks: JAX's safety checks to turn off, besides those on jquant's own kernels.

    Returns:
        A function. Call it with `function`'s arguments, or their shapes, to get a
        `jax.export.Exported`, and `serialize` that.

    Examples:
        >>> x, q = jnp.ones((2, 64)), jquant.quantize(jnp.eye(64), "int8")
        >>> data = jquant.serving.export(jax.jit(jquant.matmul))(x, q).serialize()
        >>> jquant.serving.deserialize(data).call(x, q).shape
        (2, 64)
    """
    checks = [*disabled_checks, *map(jax.export.DisabledSafetyCheck.custom_call, _targets())]
    return jax.export.export(function, platforms=platforms, disabled_checks=checks)


def deserialize(data: bytes | bytearray) -> jax.export.Exported:
    """As `jax.export.deserialize`, and makes the kernels known to this process.

    An export is a program. Load only those that you trust.

    Args:
        data: All that an export's `serialize` returned.

    Returns:
        The export, whose `call` runs it.

    Raises:
        ValueError: If the bytes are cut short, or call kernels that this jquant does not have.
    """
    try:
        exported = jax.export.deserialize(bytearray(data))
        program = exported.mlir_module()
    except (struct.error, IndexError, TypeError, NotImplementedError) as error:
        raise ValueError(
            f"These bytes are not an export, or one that is cut short ({error}). "
            "Write all that `serialize` returns."
        ) from None
    if missing := set(re.findall(r"custom_call @(jquant_\w+)", program)) - set(_targets()):
        cause = library.unsupported_reason() or "another version of jquant made it. Export it again"
        raise ValueError(f"The export calls the kernel {min(missing)}, but {cause}.")
    return exported


def _targets() -> list[str]:
    return [] if library.unsupported_reason() else cpu.targets()
