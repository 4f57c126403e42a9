"""What a description holds: a `Family` for an architecture, and the sizes of one model of it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jquant.architectures.rope import Rope
from jquant.utils.options import Options

HEAD = "lm_head"
# transformers' names of the activation functions, each with the function that it means.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
}


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture's sizes and switches.

    Attributes:
        chosen: How many experts a token goes through.
        width: Of one expert's MLP.
        normalized: Whether the chosen experts' shares are scaled to add up to one.
        dense_layers: Those that have a plain MLP instead.
        swiglu: For gpt-oss's gate: what multiplies it inside the sigmoid, and its bound.
    """

    count: int
    chosen: int
    width: int
    normalized: bool = True
    dense_layers: frozenset[int] = frozenset()
    swiglu: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One model's sizes and switches, from its config.json.

    Attributes:
        family: The `model_type` of its description.
        depth: The features of one head.
        context: The longest sequence.
        windows: For each layer, how many positions a token sees; None for all.
        score_scales: For each layer, what multiplies its attention scores.
        biased: The layers to which the config gives a bias, by the last part of their names.
        layer_ropes: For each layer, its RoPE or None; or empty, if all have `rope`.
        score_cap, logit_cap: A soft cap `c` turns `x` into `c * tanh(x / c)`.
        residual_scale: Multiplies each branch before it is added.
    """

    family: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    depth: int
    context: int
    epsilon: float
    activation: str
    tied: bool
    windows: tuple[int | None, ...]
    score_scales: tuple[float, ...]
    rope: Rope | None = None
    biased: frozenset[str] = frozenset()
    qk_norm: bool = False
    layer_ropes: tuple[Rope | None, ...] = ()
    score_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    experts: Experts | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def ropes(self) -> tuple[Rope | None, ...]:
        return self.layer_ropes or (self.rope,) * self.layers

    def size(self, axis: str) -> int:
        """The length of an axis that a `Role` names."""
        queries, keys = self.heads * self.depth, self.kv_heads * self.depth
        experts = self.experts or Experts(0, 0, 0)
        return {
            "width": self.width,
            "heads": self.heads,
            "depth": self.depth,
            "queries": queries,
            "keys": keys,
            "qkv": queries + 2 * keys,
            "mlp": self.mlp_width,
            "gate_up": 2 * self.mlp_width,
            "experts": experts.count,
            "expert_mlp": experts.width,
            "expert_gate_up": 2 * experts.width,
            "vocabulary": self.vocabulary,
            "positions": self.context,
        }[axis]


class Gguf(NamedTuple):
    """How llama.cpp holds an architecture.

    Attributes:
        name: Its `general.architecture`.
        keys: Each key of the metadata, with the field of config.json that it stands for.
        activation: The one that llama.cpp computes, as a value of `ACTIVATIONS`.
        paired: Whether the features that RoPE turns together are neighbours in q and k.
        names: The roles that it calls otherwise.
        implied: Gives the fields of config.json that no key holds, from those that the keys give.
        slides: Whether it applies the layers' windows.
        longrope: Whether it takes longrope's two sets of factors, and a RoPE of part of a head.
    """

    name: str
    keys: Mapping[str, str]
    activation: str
    paired: bool = False
    names: Mapping[str, str] = {}
    implied: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda config: {}
    slides: bool = False
    longrope: bool = False


class Family(NamedTuple):
    """The description of an architecture. All names are transformers'.

    Attributes:
        model_type: As in config.json, and so is `class_name`, under `architectures`.
        read: Reads config.json. None if jquant only renames the tensors of its GGUF files.
        body: The module that holds all but the head.
        blocks: The list of blocks, in the body.
        ends: The body's other layers, by their role in `roles.ROLES`.
        block: A block's layers, by role. A checkpoint has them in this order.
        norm: Of the residual stream: `"rms"`, or `"layer"` for a LayerNorm.
        norm_offset: Is added to each norm's weight. GGUF files hold the sum.
        conv1d: Whether a block's matrices are stored [in, out].
        biased: The roles that always have a bias.
        fused: Layers of a block that a checkpoint may hold instead of several roles, end to end.
        buffers: How the names end of tensors that older checkpoints hold, and no layer reads.
        defaults: What transformers' class takes for a field that config.json lacks.
        renamed: Regular expressions for the names in older checkpoints, with their replacements.
        interleaved: Whether experts are stored [in, out], with gate and up in alternate outputs.
        inside: The `model_type` of a larger model that holds this one, under `text_config`.
        left_out: Matches the start of the names of that model's other tensors.
    """

    model_type: str
    class_name: str
    read: Callable[[Options], Architecture] | None
    body: str
    blocks: str
    ends: Mapping[str, str]
    block: Mapping[str, str]
    gguf: Gguf
    norm: Literal["rms", "layer"] = "rms"
    conv1d: bool = False
    biased: tuple[str, ...] = ()
    fused: Mapping[str, tuple[str, ...]] = {}
    buffers: tuple[str, ...] = ()
    norm_offset: float = 0
    defaults: Mapping[str, Any] = {}
    renamed: Mapping[str, str] = {}
    interleaved: bool = False
    inside: str | None = None
    left_out: str | None = None

    def in_gguf(self, keys: Mapping[str, str] | None = None, **changes: Any) -> "Family":
        """With more keys in GGUF, and other changes there."""
        gguf = self.gguf._replace(keys={**self.gguf.keys, **(keys or {})}, **changes)
        return self._replace(gguf=gguf)

    def has(self, role: str) -> bool:
        return role == "output" or role in self.ends or role in self.block

    def path(self, role: str) -> tuple[str, ...]:
        """The modules that lead to a role's layer, from its block, or else from its parent."""
        return tuple({"output": HEAD, **self.ends, **self.block}[role].split("."))

    def layer(self, role: str, block: int | str | None = None) -> str:
        """The full name of a role's layer."""
        if role in self.block:
            return f"{self.body}.{self.blocks}.{block}.{self.block[role]}"
        return HEAD if role == "output" else f"{self.body}.{self.ends[role]}"

    def role_of(self, modules: tuple[str, ...]) -> str:
        """Of the layer that these modules lead to, from its block or from further out."""
        paths = {role: self.path(role) for role in (*self.block, *self.ends, "output")}
        return next(role for role, path in paths.items() if modules[-len(path) :] == path)
