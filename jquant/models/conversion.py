"""Quantizes a checkpoint into another a shard at a time, and resumes where it was stopped."""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jquant.architectures.description import Architecture
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import TensorInfo, tensor_infos, ties_of
from jquant.checkpoint import changes, destination, hub, resumable, writer
from jquant.checkpoint.convert import open_unless_pickled
from jquant.checkpoint.header import metadata_for
from jquant.checkpoint.mapped import mapped
from jquant.checkpoint.reader import Checkpoint
from jquant.config.config import ConfigLike, QuantConfig, as_config
from jquant.formats.plain import PlainTensor, Tensor
from jquant.models.calibration.quick import check_quick, quick_reader
from jquant.models.language_model import saved_files
from jquant.models.weights import state_dict
from jquant.models.weights.chunked import ChunkedReader, outline
from jquant.models.weights.readers import readers_of
from jquant.params import report
from jquant.utils.errors import naming
from jquant.utils.progress import Progress

# A shard is held in memory until it is full, and is the most work that a kill can lose.
SHARD_BYTES = 200_000_000


def convert(
    source: hub.Source,
    out: Path,
    config: ConfigLike,
    progress: Progress | None = None,
    keep_types: bool = False,
    quick: bool = False,
) -> list[report.Row]:
    """Writes the model that `load_model(source, config).save(out)` would, and gives its summary.

    The source's other files go with it. With `keep_types`, 16-bit floats are not widened.
    `quick` is `calibrate="quick"`.
    """
    destination.check(out)
    with changes.unchanged(source):
        model = _convert(source, out, as_config(config), progress, keep_types, quick)
    return _summary(model, mapped(Checkpoint(out)))


def is_supported(source: hub.Source) -> bool:
    """Whether a source is for `convert`, and not for transformers."""
    if (checkpoint := open_unless_pickled(source)) is None or checkpoint.tree is not None:
        return False
    try:
        model = read_architecture(checkpoint.config)
    except ValueError:
        return False
    # Only transformers keeps a vision tower. It may also do without a tensor, such as a value head.
    if importlib.util.find_spec("transformers") is None:
        return True
    if model.family != checkpoint.config["model_type"]:
        return False
    try:
        readers_of(model, tensor_infos(model), mapped(checkpoint))
    except ValueError:
        return False
    return True


def _convert(
    source: hub.Source,
    out: Path,
    config: QuantConfig,
    progress: Progress | None,
    keep_types: bool,
    quick: bool,
) -> Architecture:
    fields = hub.model_config(source)
    with naming(f"The config of {source}"):
        model = read_architecture(fields)
    schemes = state_dict.plan(model, config)
    checkpoint = Checkpoint(hub.weights_path(source))
    if quick:
        check_quick(schemes, config._kv_cache)
    if cache := config._kv_cache or checkpoint.kv_cache:
        cache.check_fit(model.layers, model.kv_heads)
    files = hub.other_files(source) | saved_files(checkpoint.files(), any(schemes.values()), cache)
    destination.check(out, files)
    state = changes.snapshot(checkpoint.path.resolve())
    options = SHARD_BYTES, schemes, keep_types, quick
    job = repr([_versions(), state, metadata_for(files=files), options])
    with (
        (quick_reader if quick else ChunkedReader)(model, checkpoint, schemes, progress) as reader,
        resumable.workplace(out, hashlib.sha256(job.encode()).hexdigest()) as folder,
    ):
        if checkpoint.origin is None:
            _check_floats(reader)
        groups = {folder / f"{n}.safetensors": infos for n, infos in enumerate(_grouped(reader))}
        for path, infos in groups.items():
            _write_shard(path, reader, infos, files, keep_types)
        writer.assemble(out, list(groups), files)
    return model


def _check_floats(reader: ChunkedReader) -> None:
    """Finds at once the faults that would otherwise wait for the tensors before them."""
    for info in reader.infos:
        reader.stored(info)
        if (scheme := reader.scheme(info)) and scheme.activations:
            with naming(info.name):
                scheme.activations.check_without_data()


def _versions() -> list[str]:
    return [importlib.metadata.version(name) for name in ("jquant", "jax")]


def _grouped(reader: ChunkedReader) -> list[list[TensorInfo]]:
    """The tensors of each shard, by the size of their codes."""
    groups: list[list[TensorInfo]] = []
    size = math.inf
    for info in reader.infos:
        scheme = reader.scheme(info)
        more = math.prod(info.shape) * (16 if scheme is None else scheme.bits) / 8
        if (size := size + more) > SHARD_BYTES:
            groups.append([])
            size = more
        groups[-1].append(info)
    return groups


def _write_shard(
    path: Path,
    reader: ChunkedReader,
    infos: list[TensorInfo],
    files: Mapping[str, bytes],
    keep_types: bool,
) -> None:
    if resumable.is_written(path):
        for info in infos:
            reader.report(info)
    else:
        tensors = reader.each(infos) if keep_types else map(_as_saved, reader.each(infos))
        resumable.write(path, zip((info.name for info in infos), tensors, strict=True), files)


def _as_saved(tensor: Tensor) -> Tensor:
    """In float32, as a model on a CPU has it. A float matrix would only double in size."""
    if isinstance(tensor, PlainTensor):
        return dataclasses.replace(tensor, dtype=np.dtype(np.float32))
    return tensor.astype(np.float32) if tensor.ndim < 2 else tensor


def _summary(model: Architecture, tensors: Mapping[str, Tensor]) -> list[report.Row]:
    names = [info.name for info in tensor_infos(model)]
    arrays = [(report.name_of(tuple(name.split("."))), outline(tensors[name])) for name in names]
    return report.rows_of(arrays, ties_of(model))
