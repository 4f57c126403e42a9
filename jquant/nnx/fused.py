"""The classes that pickles of 0.1.0 name. Each becomes today's converted layer as it loads."""

from typing import Any

from flax import nnx

from jquant.nnx.methods import adopt, converted_class
from jquant.nnx.variables import Converted


def _pickled(cls: type) -> type:
    def migrate(layer: nnx.Module, state: dict[str, Any]) -> None:
        options = state.pop("implementation"), state["precision"]
        for weight in state.values():
            if isinstance(weight, Converted):
                weight.set_metadata(options=options)
        vars(layer).update(state, precision=None)
        adopt(layer)

    members = dict(__setstate__=migrate, _float_class=cls)
    return type(f"Fused{cls.__name__}", (converted_class(cls),), members)


FusedLinear = _pickled(nnx.Linear)
FusedLinearGeneral = _pickled(nnx.LinearGeneral)
FusedEinsum = _pickled(nnx.Einsum)
FusedEmbed = _pickled(nnx.Embed)
