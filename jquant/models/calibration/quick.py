"""`calibrate="quick"`: one pass over random tokens, to balance each layer before it is rounded."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np

from jquant.architectures.description import Architecture
from jquant.architectures.tensors import tensor_infos
from jquant.calibration.balancing import balance, balance_unseen
from jquant.calibration.walk import Stream, walk
from jquant.checkpoint.reader import Checkpoint
from jquant.formats.activations import CacheRounding
from jquant.formats.scheme import Scheme
from jquant.models.calibration.floats import FloatModel
from jquant.models.calibration.folding import norms_of, scale_norm
from jquant.models.weights.chunked import ChunkedReader, Preparation
from jquant.quantizer.inputs import Inputs
from jquant.tracing.program import program_of
from jquant.utils.errors import naming
from jquant.utils.progress import Progress, share_of

_WINDOWS, _LENGTH = 4, 256
# A tokenizer numbers its common tokens first. They are more like text than the rest, and the table
# need not be read past them.
_COMMON_TOKENS = 8192


def quick_reader(
    model: Architecture,
    tensors: Checkpoint,
    schemes: Mapping[str, Scheme | None],
    progress: Progress | None,
) -> ChunkedReader:
    """Measures the model, and gives what will quantize it. Each of the two is half the progress."""
    advance = share_of(progress, 0.5)
    floats = FloatModel(model, tensors, schemes, min(model.vocabulary, _COMMON_TOKENS))
    if not floats.weights:
        raise ValueError(f"{tensors.path} has no float weight to calibrate. Start from floats.")
    sizes = collections.Counter[str]()
    for info in tensor_infos(model):
        sizes[info.layer] += math.prod(info.shape)
    total, inputs = sizes.total(), {}
    for layer, members in _measured(floats):
        inputs[layer] = members
        advance(layer, sizes.pop(layer), total)
    advance("", sizes.total(), total)
    return ChunkedReader(model, tensors, schemes, advance, _folded(floats, inputs))


def check_quick(schemes: Mapping[str, Scheme | None], cache: CacheRounding | None) -> None:
    way_out = "Remove that from the config, or calibrate on 'self' or on a text."
    for layer, scheme in schemes.items():
        if scheme and scheme.activations:
            raise ValueError(
                f"'quick' chooses how each layer's inputs are scaled and rotated, but {layer} has "
                f"activations of its own ({scheme.activations}). {way_out}"
            )
    if cache and cache.needs_data:
        raise ValueError(
            f"'quick' has only random tokens, which cannot give the peaks of a KV cache in "
            f"{cache}. {way_out}"
        )


def _measured(floats: FloatModel) -> Iterator[tuple[str, list[Inputs]]]:
    """Each layer, with the inputs part of each of its matrices."""
    shape = _WINDOWS, min(_LENGTH, floats.model.context)
    ids = np.random.default_rng(0).integers(floats.model.vocabulary, size=shape, dtype=np.int32)
    program, unseen = program_of(floats, floats.weights, ids), dict(enumerate(floats.weights))
    for products in walk(program, [stream := Stream(program, [ids])]):
        with naming(floats.weights[products[0].weight].name):
            found = balance(products, floats.weights, stream)
        for index in dict.fromkeys(product.weight for product in products):
            own = [each for each, of in zip(found, products, strict=True) if of.weight == index]
            yield unseen.pop(index).name, own
    yield from ((table.name, [balance_unseen(table.matrix(0))]) for table in unseen.values())


def _folded(floats: FloatModel, inputs: Mapping[str, list[Inputs]]) -> Preparation:
    """A norm takes over the scale of the layers that it feeds, so that they stay one product."""
    infos, vectors = tensor_infos(floats.model), dict(floats.others)
    layers, inputs = {info.keys[:-1]: info.layer for info in infos}, dict(inputs)
    for norm, fed in norms_of(floats.model):
        found = [each for keys in fed for each in inputs.get(layers[keys], [None])]
        if (first := found[0]) is not None and all(each is first for each in found):
            scale_norm(floats.model, vectors, norm, first.parts["input_scale"])
            inputs |= {layers[keys]: [dataclasses.replace(first, folded=True)] for keys in fed}
    changed = (info for info in infos if vectors.get(info.keys) is not floats.others.get(info.keys))
    return Preparation(inputs, {info.name: np.asarray(vectors[info.keys]) for info in changed})
