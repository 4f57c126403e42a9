"""`QuantLinear` and `QuantEmbedding`."""

from typing import Any

import torch
from torch import Tensor, nn

from jquant.formats.scheme import Scheme
from torch_bridge.holder import Holder
from torch_bridge.ops import checked_options

# What `nn.Embedding` can do only to a float table, and the value that turns each off.
_FLOAT_ONLY = {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}


class QuantLinear(Holder, nn.Linear):  # type: ignore[override]
    """`nn.Linear` with a packed weight, which is zero until one is loaded or assigned.

    Args:
        in_features, out_features: The sizes of the last axis of the input, and of the output.
        bias: Whether there is one. It is float, and starts at zero.
        device: Of the weight and the bias.
        dtype: The type of the bias, and that which the weight decodes to.
        scheme: How the weight is packed. None accepts any packed weight, and packs floats as nf4.
        precision: `"exact"`, or `"fast"`, which lets the CPU kernels round the input to int8.
        implementation: `"torch"`, or `"cpu"`, which raises if its kernels cannot serve. `"auto"`
            takes those on a CPU, or else torch's ops with a warning.
    """

    _DEFAULT_SCHEME = "nf4"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str | Scheme | None = None,
        precision: Any = "exact",
        implementation: str = "auto",
    ) -> None:
        like = torch.empty(0, device=device, dtype=dtype)
        super().__init__(scheme, (in_features, out_features), like)
        self.precision, self.implementation = checked_options(precision, implementation)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter(
            "bias", nn.Parameter(like.new_zeros(out_features)) if bias else None
        )

    def forward(self, input: Tensor) -> Tensor:
        return self.packed.linear(input, self.bias, self.precision, self.implementation)

    def extra_repr(self) -> str:
        how = self.packed.spec.activations
        activations = "" if how is None else f", activations=({how})"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.scheme}, precision={self.precision}, "
            f"implementation={self.implementation}{activations}"
        )


class QuantEmbedding(Holder):
    """`nn.Embedding` with a packed table, of which a call decodes only the rows asked for.

    The table is zero until one is loaded or assigned.

    Args:
        num_embeddings, embedding_dim: The number of rows, and the length of each.
        padding_idx, norm_type: Are kept, but have no effect on a table that does not change.
        max_norm, scale_grad_by_freq, sparse: Are refused, unless they are at their defaults.
        device: Of the table.
        dtype: The type that rows decode to.
        scheme: How the table is packed, along its features. None accepts any packed table, and
            packs floats as int8.
    """

    _DEFAULT_SCHEME = "int8"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        scheme: str | Scheme | None = None,
    ) -> None:
        like = torch.empty(0, device=device, dtype=dtype)
        super().__init__(scheme, (embedding_dim, num_embeddings), like)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is outside the {num_embeddings} rows.")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        refuse_float_only(self)

    def forward(self, input: Tensor) -> Tensor:
        return self.packed.take(input)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}, scheme={self.scheme}"


def refuse_float_only(embedding: nn.Module) -> None:
    for option, off in _FLOAT_ONLY.items():
        if (value := getattr(embedding, option)) != off:
            raise ValueError(
                f"{option}={value} needs a table that can change, and a packed one cannot. "
                "Turn it off, or keep this embedding in float."
            )
