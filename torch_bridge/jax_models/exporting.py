"""Exports a torch module for the shapes of one call, from a twin that holds no weights."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from torch_bridge.arrays import numpy_dtype, torch_dtype
from torch_bridge.jax_models.aten import OPS, name_of


def twin_of(module: nn.Module, weights: Iterable[Tensor]) -> nn.Module:
    """A copy in evaluation mode, with blanks for these. Memory that is never written is free."""
    memo: dict[int, Any] = {id(tensor): _blank(tensor) for tensor in weights}
    for layer in module.modules():  # Such as `weight_norm`'s result, which cannot be copied.
        computed = (t for t in vars(layer).values() if isinstance(t, Tensor) and t.grad_fn)
        memo |= {id(tensor): tensor.detach() for tensor in computed}
    twin = copy.deepcopy(module, memo).cpu().eval()
    for layer in twin.modules():
        _make_traceable(getattr(layer, "config", None))
    return twin


def export(
    twin: nn.Module, arguments: Callable[..., Any], likes: Sequence[Any], sizes: Sequence[Any]
) -> tuple[ExportedProgram, Any]:
    """A program of flat tensors, in operators of the table; and the structure of its results.

    Args:
        twin: It is the program's submodule `module`.
        arguments: Gives the call's arguments and keywords, from the tensors.
        likes: The tensors' shapes and types. A size that is symbolic in JAX stays so.
        sizes: The shapes to trace with.
    """
    structures = []

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = twin

        def forward(self, tensors: Sequence[Tensor]) -> list[Any]:
            args, kwargs = arguments(tensors)
            results, structure = jax.tree.flatten(_plain(self.module(*args, **kwargs)))
            structures.append(structure)
            return results

    tensors = [
        torch.empty(n, dtype=_input_dtype(a.dtype)) for a, n in zip(likes, sizes, strict=True)
    ]
    symbolic = [
        {axis: Dim.DYNAMIC for axis, n in enumerate(like.shape) if jax.export.is_symbolic_dim(n)}
        for like in likes
    ]
    if any(symbolic) and torch.__version__ < "2.9":
        raise ValueError(
            f"Symbolic sizes need torch 2.9 or later, which records all that a module assumes of "
            f"them; {torch.__version__} is installed. Upgrade it, or export for fixed sizes."
        )
    options: Any = dict(
        dynamic_shapes=(symbolic,), prefer_deferred_runtime_asserts_over_guards=True
    )
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of its own calls.
        program = torch.export.export(Flat(), (tensors,), **options if any(symbolic) else {})
        table = torch.export.default_decompositions().items()
        program = program.run_decompositions({op: f for op, f in table if name_of(op) not in OPS})
    return program, structures[-1]


def _blank(tensor: Tensor) -> Tensor:
    dtype = numpy_dtype(tensor.dtype)
    dtype = jax.dtypes.canonicalize_dtype(dtype) if tensor.is_floating_point() else dtype
    blank = torch.empty(tensor.shape, dtype=torch_dtype(np.dtype(dtype)))
    return nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank


def _make_traceable(config: Any) -> None:
    """A transformers model's cache is no tensor, and its loop over experts goes by the data."""
    if getattr(config, "use_cache", None):
        config.use_cache = False
    if hasattr(config, "_experts_implementation"):
        config._experts_implementation = "grouped_mm"


def _input_dtype(dtype: np.dtype) -> torch.dtype:
    """JAX's usual integers stand for torch's, which many operators insist on."""
    return torch.int64 if dtype == np.int32 else torch_dtype(dtype)


def _plain(result: Any) -> Any:
    if isinstance(result, Mapping):
        return {key: _plain(value) for key, value in result.items()}
    if isinstance(result, tuple | list):
        return tuple(map(_plain, result))
    if result is None or isinstance(result, Tensor | int | float | torch.SymInt):
        return result
    raise ValueError(
        f"The module returns a {type(result).__name__}, which a JAX function cannot. Wrap it in a "
        "module that returns tensors, in tuples and dicts."
    )
