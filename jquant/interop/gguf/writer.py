"""`jquant convert --to gguf`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jquant.architectures.description import Family
from jquant.architectures.registry import family_of, read_architecture
from jquant.architectures.tensors import KINDS, TensorInfo, tensor_infos
from jquant.checkpoint import atomic, joining
from jquant.checkpoint.gguf.container import FLOAT_TYPES
from jquant.checkpoint.gguf.names import head_count_key, paired_rows, to_gguf
from jquant.formats.plain import PlainTensor, Tensor
from jquant.interop.export import check_vacant, fits, float_config, load_source
from jquant.interop.gguf import vocabulary
from jquant.interop.gguf.encode import encode
from jquant.interop.gguf.metadata import from_config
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
    for name, factors in rope_factors.items():
        writer.add_tensor(name, factors)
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
    leaf = "bias" if info.name.endswith("bias") else "weight"
    name = to_gguf(family, info.role, info.block, leaf)
    if isinstance(tensor, np.ndarray) and info.kind == "conv1d":
        tensor = tensor.mT
    if info.kind == "scale" and family.norm_offset:
        tensor = np.asarray(tensor, np.float32) + family.norm_offset
    type_id, data = _packed(tensor) if isinstance(tensor, PlainTensor) else _floats(tensor, info)
    if key := head_count_key(family, name):
        data = data[paired_rows(len(data), keys[key])]
    parts = {name: data}
    if info.role == "ffn_gate_up_exps":
        halves = (data[:, ::2], data[:, 1::2]) if family.interleaved else np.split(data, 2, 1)
        parts = {name.replace("gate_up", p): h for p, h in zip(("gate", "up"), halves, strict=True)}
    for name, part in parts.items():
        writer.add_tensor(
            name, np.ascontiguousarray(part), raw_dtype=gguf.GGMLQuantizationType(type_id)
        )


def _packed(tensor: PlainTensor) -> tuple[int, np.ndarray]:
    if len(tensor.shape) == 2:
        return encode(tensor)
    members = (encode(joining.members(tensor, number)) for number in range(tensor.shape[0]))
    types, data = zip(*members, strict=True)
    if len(set(types)) > 1:
        raise ValueError("its experts do not all fit one of GGUF's types. Quantize it again.")
    return types[0], np.stack(data)


def _floats(values: np.ndarray, info: TensorInfo) -> tuple[int, np.ndarray]:
    """A matrix takes the narrowest type that is exact. llama.cpp needs all else in float32."""
    exact = [id_ for id_, dtype in FLOAT_TYPES.items() if fits(values, dtype)]
    type_id = max(exact, default=0) if info.kind in KINDS else 0
    return type_id, values.astype(FLOAT_TYPES[type_id], order="C")
