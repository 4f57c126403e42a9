"""A mixture's experts, which transformers stacks in parameters of three axes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jquant.formats.scheme import Scheme
from torch_bridge.gathered import by_member
from torch_bridge.holder import Held, Keeper, weight_tensor
from torch_bridge.packed import Packed

# Experts outside transformers' convention, whose own `forward` multiplies by the stacks.
_OTHERS = {
    "JetMoeParallelExperts": {"weight": True},
    "Llama4TextExperts": {"gate_up_proj": False, "down_proj": False},
}


def stacks_of(module: Any) -> dict[str, bool]:
    """The names of a module's stacks of experts, and whether each one's matrices are [out, in]."""
    if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        # What transformers calls transposed is [in, out].
        return dict.fromkeys([_first_stack(module), "down_proj"], not module.is_transposed)
    return next((_OTHERS[c.__name__] for c in type(module).__mro__ if c.__name__ in _OTHERS), {})


def is_conventional(cls: Any) -> bool:
    """Whether its `forward` is one that transformers swaps for other implementations too."""
    return hasattr(cls, "_apply_gate") and hasattr(cls.forward, "__wrapped__")


def _first_stack(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


class QuantExperts(Keeper):
    """Mixed into a class of experts. A token is multiplied by only the experts chosen for it.

    Attributes:
        packed, declared: As in `Holder`, by the name of each stack that is packed.
        precision, implementation: As in `QuantLinear`.
    """

    packed: Any
    declared: dict[str, Scheme | None]
    precision: str
    implementation: str

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        count, (tokens, chosen) = self._count(), top_k_index.shape
        # An index past the last expert stands for none.
        shares = top_k_weights.masked_fill(top_k_index >= count, 0)
        index = top_k_index.clamp(max=count - 1).flatten()
        x = hidden_states.repeat_interleave(chosen, 0)
        x = self._project(_first_stack(self), x, index)
        x = self._project(
            "down_proj", self._apply_gate(x) if self.has_gate else self.act_fn(x), index
        )
        if getattr(self, "has_post_expert_norm", False):
            x = self._apply_post_expert_norm(x, index)
        y = x.unflatten(0, (tokens, chosen)) * shares[..., None]
        return y.sum(1).to(hidden_states.dtype)

    def to_float(self) -> None:
        """Becomes its original class again, with the weights decoded."""
        del self.precision, self.implementation
        self._restore()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """PEFT passes over a stack that is not listed here, with no word, even one that an adapter
        holds. Any other caller would go on to move or train it, and so is not shown it.
        """
        own, frame = super().named_parameters(*args, **kwargs), inspect.currentframe()
        caller = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
        if not caller.startswith("peft."):
            return own
        return iter([*((leaf, getattr(self, leaf)) for leaf in self._held()), *own])

    def extra_repr(self) -> str:
        schemes = ", ".join(f"{leaf}={packed.spec.scheme}" for leaf, packed in self.packed.items())
        return f"{schemes}, precision={self.precision}, implementation={self.implementation}"

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("declared", ()):
            return weight_tensor(self.packed[name])
        return super().__getattr__(name)

    def _held(self) -> dict[str, Held]:
        """In the float module's order, by which PEFT nests its adapters."""
        declared = vars(self).get("declared", {})
        leaves = (leaf for leaf in stacks_of(self) if leaf in declared)
        return {leaf: Held(self.packed[leaf], declared[leaf]) for leaf in leaves}

    def _hold(self, leaf: str, packed: Packed, declared: Scheme | None) -> None:
        if "declared" not in vars(self):
            self.packed, self.declared = nn.ModuleDict(), {}
            self.precision, self.implementation = "exact", "auto"
        self.packed[leaf], self.declared[leaf] = packed, declared

    def _count(self) -> int:
        return self.packed[next(iter(self.declared))].codes.shape[0]

    def _project(self, leaf: str, x: Tensor, index: Tensor) -> Tensor:
        if leaf in self.declared:
            y = self.packed[leaf].gathered(x, index, self.precision, self.implementation)
        else:
            stack = getattr(self, leaf)
            y = _float_product(x, index, stack if self.is_transposed else stack.mT)
        return y + getattr(self, f"{leaf}_bias")[index].to(y.dtype) if self.has_bias else y


def _float_product(x: Tensor, index: Tensor, stack: Tensor) -> Tensor:
    """For a stack [members, in, out] that a rule left float, beside one that is packed."""
    if torch.compiler.is_compiling():
        return (x[:, None] @ stack[index])[:, 0]
    return by_member(x, index, stack.shape[-1], lambda rows, member: rows @ stack[member])
