"""`jquant convert --to gguf`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jquant.architectures.description import Family
from jquant.architectures.registry import family_of, read_architecture
from jquant.architectures.tensors import TensorInfo, tensor_infos
from jquant.checkpoint import atomic
from jquant.checkpoint.gguf.config import ROPE_FACTORS, from_config
from jquant.checkpoint.gguf.container import FLOAT_TYPES
from jquant.checkpoint.gguf.names import head_count_key, paired_rows, to_gguf
from jquant.formats.plain import PlainTensor, Tensor
from jquant.interop.export import check_vacant, fits, float_config, load_source
from jquant.interop.gguf import vocabulary
from jquant.interop.gguf.encode import encode
from jquant.utils.errors import naming

_TYPES = gguf.GGUFValueType
_VALUE_TYPES = {
    bool: _TYPES.BOOL,
    int: _TYPES.UINT32,
    float: _TYPES.FLOAT32,
    str: _TYPES.STRING,
    list: _TYPES.ARRAY,
}


def export(source: str, out: Path, quant: str | None) -> None:
    """Writes the file `out`; or model.gguf in it, if it is a folder."""
    out = out / "model.gguf" if out.is_dir() else out
    check_vacant(out)
    write(out, *load_source(source, quant))


def write(out: Path, tensors: Mapping[str, Tensor], files: Mapping[str, bytes]) -> None:
    config = float_config(files)
    model = read_architecture(config)
    architecture, keys, rope_factors = from_config(config, model)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary.to_metadata(files, model.vocabulary)

    writer = gguf.GGUFWriter(None, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    if rope_factors is not None:
        writer.add_tensor(ROPE_FACTORS, rope_factors)
    for info in tensor_infos(model):
        with naming(info.name):
            _add_tensor(writer, keys, family_of(model), info, tensors[info.name])
    with atomic.replacing(out) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _add_tensor(
    writer: gguf.GGUFWriter,
    keys: Mapping[str, Any],
    family: Family,
    info: TensorInfo,
    tensor: Tensor,
) -> None:
    name = to_gguf(info.role, info.block, info.name.rpartition(".")[2])
    if isinstance(tensor, np.ndarray) and info.kind == "conv1d":
        tensor = tensor.T
    type_id, data = encode(tensor) if isinstance(tensor, PlainTensor) else _floats(tensor)
    if key := head_count_key(family, name):
        data = data[paired_rows(len(data), keys[key])]
    writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType(type_id))


def _floats(values: np.ndarray) -> tuple[int, np.ndarray]:
    """A matrix takes the narrowest type that is exact. llama.cpp needs vectors in float32."""
    exact = [id_ for id_, dtype in FLOAT_TYPES.items() if fits(values, dtype)]
    type_id = max(exact, default=0) if values.ndim > 1 else 0
    return type_id, values.astype(FLOAT_TYPES[type_id], order="C")
