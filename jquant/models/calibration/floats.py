"""A checkpoint's float model, which is never whole in memory."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jquant.architectures.description import Architecture
from jquant.architectures.tensors import KINDS, TensorInfo, tensor_infos
from jquant.array.views import View
from jquant.checkpoint.experts import FloatStack
from jquant.checkpoint.mapped import mapped, take_rows
from jquant.checkpoint.reader import Checkpoint
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme
from jquant.models.network.decoder import Decoder
from jquant.models.network.layers import Settings
from jquant.models.weights import state_dict
from jquant.models.weights.chunked import outline
from jquant.models.weights.readers import readers_of
from jquant.tracing.members import Weight
from jquant.utils.errors import naming

FLOAT32 = np.dtype(np.float32)


class FloatModel:
    """The model in float32, as a function of the weights that have a scheme.

    Given a `vocabulary`, it knows only so many of the first tokens.

    Attributes:
        weights: Those that are not packed already. Each is read whenever it is needed.
        schemes: Theirs.
        others: The rest of the parameters, by their keys.
    """

    def __init__(
        self,
        model: Architecture,
        tensors: Checkpoint,
        schemes: Mapping[str, Scheme | None],
        vocabulary: int | None = None,
    ) -> None:
        self.model = dataclasses.replace(model, vocabulary=vocabulary or model.vocabulary)
        self._readers = readers_of(model, tensor_infos(model), mapped(tensors))
        self._cut: set[str] = set()
        self.others: dict[tuple[str, ...], Any] = {}
        self.weights, self.schemes, self._keys = [], [], []
        for whole, info in zip(tensor_infos(model), tensor_infos(self.model), strict=True):
            stored = self._readers[info.name]()
            with naming(info.name):
                state_dict.check_tensor(whole, outline(stored))
            if info.shape != whole.shape:
                self._cut.add(info.name)
            scheme = schemes.get(info.layer) if info.kind in KINDS else None
            if scheme is not None and not isinstance(stored, PlainTensor):
                self.weights.append(self._weight(info))
                self.schemes.append(scheme)
                self._keys.append(info.keys)
            else:
                self.others[info.keys] = self._read(info, scheme)

    def __call__(self, arrays: Sequence[jax.Array], ids: jax.Array) -> jax.Array:
        return float_logits(self.model, self.params(arrays), ids)

    def params(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return traverse_util.unflatten_dict(
            self.others | dict(zip(self._keys, arrays, strict=True))
        )

    def _weight(self, info: TensorInfo) -> Weight:
        shape = (*info.shape[:-2], *info.shape[:-3:-1]) if info.kind == "linear" else info.shape
        kind, like = KINDS[info.kind], jax.ShapeDtypeStruct(shape, FLOAT32)
        view = View.plain(shape, -1 if kind == "embedding" else -2)
        read = functools.partial(self._stack if info.is_stack else self._matrix, info)
        return Weight(info.layer, kind, like, read, view)

    def _stored(self, info: TensorInfo) -> Any:
        tensor = self._readers[info.name]()
        return take_rows(tensor, 0, info.shape[0]) if info.name in self._cut else tensor

    def _stack(self, info: TensorInfo) -> FloatStack:
        stack = self._stored(info)
        return FloatStack(info.shape[0], lambda number: state_dict.turned(info, stack[number]))

    def _matrix(self, info: TensorInfo) -> jax.Array:
        return _widened(self._stored(info), info.kind == "linear")

    def _read(self, info: TensorInfo, scheme: Scheme | None) -> Any:
        param = state_dict.to_param(info, self._stored(info), scheme)
        return (jnp.asarray(param) if isinstance(param, np.ndarray) else param).astype(FLOAT32)


def float_logits(model: Architecture, params: Any, ids: jax.Array) -> jax.Array:
    decoder = Decoder(model, Settings(FLOAT32, "exact", "auto", followed=True))
    output: Any = decoder.apply({"params": params}, ids, jnp.ones(ids.shape, bool), None)
    return output[0]


@functools.partial(jax.jit, static_argnums=1)
def _widened(matrix: jax.Array, is_turned: bool) -> jax.Array:
    return (matrix.T if is_turned else matrix).astype(FLOAT32)
