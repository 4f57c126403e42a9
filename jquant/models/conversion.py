"""Quantizes a checkpoint into another a shard at a time, and resumes where it was stopped."""

import dataclasses
import hashlib
import importlib.metadata
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jquant import report
from jquant.checkpoint import resumable, writer
from jquant.checkpoint.mapped import mapped
from jquant.checkpoint.plain import PlainTensor, Tensor
from jquant.checkpoint.reader import Checkpoint
from jquant.config.config import ConfigLike, as_config
from jquant.errors import naming
from jquant.models import hub, weights
from jquant.models.architecture import Architecture, read_architecture
from jquant.models.decoder import HEAD, slots_of, table_name
from jquant.models.language_model import saved_files
from jquant.models.parts import Slot
from jquant.models.slabs import SlabReader, outline
from jquant.progress import Progress

# A shard is held in memory until it is full, and is the most work that a kill can lose.
SHARD_BYTES = 200_000_000


def convert(
    source: hub.Source, out: Path, config: ConfigLike, progress: Progress | None = None
) -> list[report.Row]:
    """Writes the model that `load_model(source, config).save(out)` would, and gives its summary."""
    writer.check_destination(out)
    config, fields = as_config(config), hub.model_config(source)
    with naming(f"The config of {source}"):
        model = read_architecture(fields)
    schemes = weights.plan(model, config)
    checkpoint = Checkpoint(hub.weights_path(source))
    if cache := config._kv_cache or checkpoint.kv_cache:
        cache.check_fit(model.layers, model.kv_heads)
    files = saved_files(checkpoint.files(), any(schemes.values()), cache)
    state = _state_of(checkpoint.path)
    job = repr([_versions(), SHARD_BYTES, state, files, schemes])
    with (
        SlabReader(model, checkpoint, schemes, progress) as reader,
        resumable.workplace(out, hashlib.sha256(job.encode()).hexdigest()) as folder,
    ):
        if checkpoint.origin is None:
            _check_floats(reader)
        shards = [_shard(reader, folder, files, *each) for each in enumerate(_grouped(reader))]
        if _state_of(checkpoint.path) != state:
            raise ValueError(f"{source} changed while it was being read. Run the command again.")
        writer.assemble(out, shards, files)
    return _summary(model, mapped(Checkpoint(out)))


def _check_floats(reader: SlabReader) -> None:
    """Finds at once the faults that would otherwise wait for the tensors before them."""
    for slot in reader.slots:
        reader.stored(slot)
        if (scheme := reader.scheme(slot)) and scheme.activations:
            with naming(slot.name):
                scheme.activations.check_without_data()


def _versions() -> list[str]:
    return [importlib.metadata.version(name) for name in ("jquant", "jax")]


def _state_of(path: Path) -> tuple[Path, list[tuple[str, int, int, int]]]:
    """What changes if a file of weights does. A copy can keep `mtime`, but not `ctime`."""
    folder = path if path.is_dir() else path.parent
    files = {path, *folder.glob("*.safetensors*"), *folder.glob("*.gguf")}
    stats = ((file.name, file.stat()) for file in sorted(files) if file.is_file())
    return path.resolve(), [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


def _grouped(reader: SlabReader) -> list[list[Slot]]:
    """The slots of each shard, by the size of their codes."""
    groups: list[list[Slot]] = []
    size = math.inf
    for slot in reader.slots:
        scheme = reader.scheme(slot)
        more = math.prod(slot.shape) * (16 if scheme is None else scheme.bits) / 8
        if (size := size + more) > SHARD_BYTES:
            groups.append([])
            size = more
        groups[-1].append(slot)
    return groups


def _shard(
    reader: SlabReader, folder: Path, files: Mapping[str, bytes], number: int, slots: list[Slot]
) -> Path:
    if resumable.is_written(path := folder / f"{number}.safetensors"):
        for slot in slots:
            reader.report(slot)
    else:
        tensors = map(_as_saved, reader.each(slots))
        resumable.write(path, zip((slot.name for slot in slots), tensors, strict=True), files)
    return path


def _as_saved(tensor: Tensor) -> Tensor:
    """In float32, as a model on a CPU has it. A float matrix would only double in size."""
    if isinstance(tensor, PlainTensor):
        return dataclasses.replace(tensor, dtype=np.dtype(np.float32))
    return tensor.astype(np.float32) if tensor.ndim < 2 else tensor


def _summary(model: Architecture, tensors: Mapping[str, Tensor]) -> list[report.Row]:
    names = [slot.name for slot in slots_of(model)]
    arrays = [(report.name_of(tuple(name.split("."))), outline(tensors[name])) for name in names]
    return report.rows_of(arrays, {HEAD: table_name(model)} if model.tied else {})
