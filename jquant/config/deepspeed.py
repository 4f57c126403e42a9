"""DeepSpeed's configs: small floats, `weight_quantization`'s integers, and ZeRO's placement."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jquant.config.rules import Rule
from jquant.formats.scheme import Scheme
from jquant.utils.errors import naming
from jquant.utils.values import boolean, choice, fields_of, integer, positive

FP_FORMATS = {4: "fp4", 6: "fp6", 8: "ds_fp8", 12: "fp12"}
FP_GROUP_SIZE = 512
INT_BITS = (4, 8)
_OFFLOADS = {"none": None, "cpu": "host", "nvme": "disk"}
# These tune DeepSpeed's own buffers.
_OFFLOAD_TUNING = ("buffer_count", "buffer_size", "max_in_cpu", "pin_memory")


class Placement(NamedTuple):
    """Where a language model's weights are kept.

    Attributes:
        fully_sharded: Whether they are spread over a mesh, and gathered a layer at a time.
        offload: `"host"`, `"disk"` or None.
        folder: Where on disk, if the config says.
    """

    fully_sharded: bool = False
    offload: str | None = None
    folder: str | None = None


def read_placement(config: Mapping[str, Any]) -> Placement:
    """Reads `zero_optimization`. Its other keys are about gradients, optimizers and buffers."""
    zero = config.get("zero_optimization")
    if zero is None or isinstance(zero, bool):  # True once meant stage 1.
        return Placement()
    with naming("zero_optimization"):
        fields = fields_of(zero, optional=None)
        stage = integer("stage", fields.get("stage", 0), range(4))
        legacy = boolean("cpu_offload_param", fields.get("cpu_offload_param") or False)
        offload, folder = _offload(fields.get("offload_param") or {"device": legacy and "cpu"})
        if offload and stage != 3:
            raise ValueError(f"'offload_param' needs 'stage' 3, not {stage}. Set it to 3.")
    return Placement(stage == 3, offload, folder)


def _offload(settings: object) -> tuple[str | None, str | None]:
    with naming("offload_param"):
        fields = fields_of(settings, optional=["device", "nvme_path", *_OFFLOAD_TUNING])
        offload = _OFFLOADS[choice("device", fields.get("device") or "none", _OFFLOADS)]
        folder = fields.get("nvme_path") if offload == "disk" else None
        if not isinstance(folder, str | None):
            raise ValueError(f"'nvme_path' is {folder!r:.80}, but must name a folder.")
    return offload, folder


def read_fp(config: Mapping[str, Any]) -> tuple[Rule, ...]:
    fields = fields_of(config, required=["bits"], optional=["group_size", "quant_method"])
    name = FP_FORMATS[integer("bits", fields["bits"], FP_FORMATS)]
    group = positive("group_size", fields.get("group_size", FP_GROUP_SIZE))
    return (Rule("*", Scheme(name, (group, 1), method="deepspeed"), kinds=("linear",)),)


def read_int(config: Mapping[str, Any]) -> tuple[Rule, ...]:
    """Reads `weight_quantization`. The rest of a DeepSpeed config is about other things."""
    if "weight_quantization" not in config:
        if read_placement(config) == Placement():
            raise ValueError(
                "it neither quantizes nor places weights. Add 'weight_quantization', or set "
                "'stage' to 3 in 'zero_optimization'."
            )
        return ()
    sections = ["post_init_quant", "quantized_initialization"]
    with naming("weight_quantization"):
        fields = fields_of(config["weight_quantization"], optional=sections)
        named, everywhere = (fields.get(section) or {} for section in sections)
        if not isinstance(named, Mapping) or not all(isinstance(key, str) for key in named):
            raise ValueError(f"'post_init_quant' must map names to settings, not be {named!r:.80}.")
        rules = [Rule(key, _int_scheme(key, value), "substring") for key, value in named.items()]
        if everywhere:
            rules.append(Rule("*", _int_scheme(sections[1], everywhere)))
        if not rules:
            raise ValueError(f"it quantizes nothing. Fill in {' or '.join(map(repr, sections))}.")
    return tuple(rules)


def _int_scheme(name: str, settings: object) -> Scheme:
    with naming(repr(name)):
        fields = fields_of(settings, required=["num_bits", "group_size", "group_dim", "symmetric"])
        bits = integer("num_bits", fields["num_bits"], INT_BITS)
        group = positive("group_size", fields["group_size"])
        # DeepSpeed's weights are [out, in].
        tile = (group, 1) if integer("group_dim", fields["group_dim"], (0, 1)) else (1, group)
        symmetric = boolean("symmetric", fields["symmetric"])
    # DeepSpeed has the field, but no symmetric quantizer to follow.
    return Scheme(f"int{bits}", tile, symmetric, method="minmax" if symmetric else "deepspeed")
