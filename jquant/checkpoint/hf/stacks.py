"""Quantized layers whose tensors have a leading axis of experts."""

from jquant.checkpoint import joining
from jquant.checkpoint.hf.layer import Layer, Method
from jquant.checkpoint.safetensors_files import Entry
from jquant.formats.plain import PlainTensor

_CODES = (".weight", ".weight_packed", ".qweight")
_SCALES = ("_scale_inv", "_scale")


def name_as_layers(entries: dict[str, Entry]) -> set[str]:
    """Renames a bare stack `w` and its `w_scale` as a layer's tensors. Returns those stacks."""
    bare = {
        name
        for name, entry in entries.items()
        if (len(entry.shape), entry.dtype.itemsize) == (3, 1) and name.endswith("_proj")
        if any(name + scale in entries for scale in _SCALES)
    }
    for name in bare:
        for suffix in ("", *_SCALES):
            if name + suffix in entries:
                entries[f"{name}.weight{suffix}"] = entries.pop(name + suffix)
    return bare


def read(method: Method, layer: Layer) -> PlainTensor:
    """A method reads one matrix, so it is shown each member of a stack as a layer."""
    shapes = [layer.entries[suffix].shape for suffix in _CODES if suffix in layer]
    if not (shapes and len(shapes[0]) == 3 and (count := shapes[0][0])):
        return _read_whole(method, layer)
    members = (
        Layer(layer.name, {suffix: _member(e, at, count) for suffix, e in layer.entries.items()})
        for at in range(count)
    )
    if (tensor := joining.stacked([_read_whole(method, member) for member in members])) is None:
        raise ValueError("its experts are not all quantized alike.")
    return tensor


def _read_whole(method: Method, layer: Layer) -> PlainTensor:
    tensor = method.read(layer)
    layer.check_all_used()
    return tensor


def _member(entry: Entry, at: int, count: int) -> Entry:
    """A tensor without the stack's axis, such as a lone scale, serves every member."""
    if entry.shape[:1] != (count,):
        return entry
    return entry._replace(offset=entry.offset + at * entry.nbytes // count, shape=entry.shape[1:])
