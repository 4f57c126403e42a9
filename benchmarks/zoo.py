"""Language models from many libraries, as their authors wrote them, with random weights.

Each builder imports its own package, so that a missing one leaves the others usable.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import flax_models
from benchmarks.zoo_twin import CHOSEN, EXPERTS, Design, Size, attention, normalize

# Set at once, as gemma imports TensorFlow, which imports Keras.
os.environ["KERAS_BACKEND"] = "jax"

KEY = jax.random.key(0)
TOKEN = jnp.array([[7]])


class Model(NamedTuple):
    """`fn(params, ids)` gives logits. A Flax model can be built again from a changed module."""

    fn: Callable[[Any, jax.Array], jax.Array]
    params: Any
    design: Design
    rebuild: Callable[[Callable[..., Any]], tuple[Callable[..., jax.Array], Any]] | None = None


def _from_linen(module: nn.Module, design: Design, call: Callable[..., Any]) -> Model:
    """`call(method, first, ids)` runs `apply` or `init` in the way that this module wants."""

    def build(convert: Callable[..., Any]) -> tuple[Callable[..., jax.Array], Any]:
        changed = convert(module)

        def fn(variables: Any, ids: jax.Array) -> jax.Array:
            out = call(changed.apply, variables, ids)
            return getattr(out, "logits", out)

        return fn, jax.jit(lambda key: call(changed.init, key, TOKEN))(KEY)

    return Model(*build(lambda module: module), design, build)


def _from_nnx(model: nnx.Module, design: Design, inputs: Callable[..., dict]) -> Model:
    """`inputs(ids)` are the keyword arguments that this model wants."""

    def function(model: nnx.Module) -> tuple[Callable[..., jax.Array], Any]:
        graph, state = nnx.split(model)
        return lambda state, ids: nnx.merge(graph, state, copy=True)(ids, **inputs(ids)), state

    def build(convert: Callable[..., Any]) -> tuple[Callable[..., jax.Array], Any]:
        return function(convert(nnx.clone(model), TOKEN, **inputs(TOKEN)))

    return Model(*function(model), design, build)


def _plainly(method: Callable[..., Any], first: Any, ids: jax.Array) -> Any:
    return method(first, ids)


def _gemma_config(size: Size) -> dict[str, Any]:
    return dict(
        num_embed=size.vocabulary,
        embed_dim=size.width,
        hidden_dim=size.hidden,
        num_heads=size.heads,
        head_dim=size.width // size.heads,
        num_kv_heads=size.heads // 2,
        final_logit_softcap=None,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
    )


_GEMMA = Design(qkv="q,kv", gate="joined", rotary=True, post_norms=True, tied=True)


def gemma(size: Size) -> Model:
    """Gemma 3, whose layers are einsums of its own."""
    from gemma import gm

    config = gm.nn.config.TransformerConfig(
        **_gemma_config(size),
        attention_types=(gm.nn.AttentionType.GLOBAL,) * size.depth,
        use_qk_norm=True,
        transpose_gating_einsum=True,
    )
    return _from_linen(gm.nn.Transformer(config=config, dtype=jnp.float32), _GEMMA, _plainly)


def gemma_experts(size: Size) -> Model:
    """Gemma 4's mixture of experts, which transposes and reshapes a stack for `ragged_dot`."""
    from gemma.gm.nn.gemma4 import _config, _modules, _transformer

    config = _config.TransformerConfig(
        **_gemma_config(size),
        attention_types=(_modules.AttentionType.GLOBAL,) * size.depth,
        global_rope_proportion=1.0,
        enable_moe=True,
        num_experts=EXPERTS,
        top_k_experts=CHOSEN,
        expert_dim=size.width,
        moe_dense_hidden_dim=size.hidden,
    )
    module = _transformer.Transformer(config=config, dtype=jnp.float32)
    return _from_linen(module, _GEMMA._replace(experts=True), _plainly)


def gpt2(size: Size) -> Model:
    """transformers 4's FlaxGPT2, which stores its kernels as [out, in]."""
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    def call(method: Callable[..., Any], first: Any, ids: jax.Array) -> Any:
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        return method(first, ids, jnp.ones_like(ids), positions)

    shape = dict(n_embd=size.width, n_inner=size.hidden, n_head=size.heads, n_layer=size.depth)
    config = GPT2Config(size.vocabulary, n_positions=64, **shape)
    design = Design(qkv="qkv", layer_norm=True, bias=True, positions=64, tied=True)
    return _from_linen(FlaxGPT2LMHeadModel.module_class(config), design, call)


def bonsai(size: Size) -> Model:
    """jax-ml's Qwen3, which indexes its table and does not call it."""
    from bonsai.models.qwen3 import modeling

    def inputs(ids: jax.Array) -> dict[str, Any]:
        cache = modeling.init_cache(config, *ids.shape, generate_steps=0, dtype=jnp.float32)
        return dict(cache=cache, segment_ids=jnp.ones_like(ids))

    config = modeling.ModelConfig(
        num_layers=size.depth,
        vocab_size=size.vocabulary,
        emb_dim=size.width,
        mlp_dim=size.hidden,
        num_heads=size.heads,
        head_dim=size.width // size.heads,
        num_kv_heads=size.heads // 2,
        rope_theta=1_000_000,
        rope_scaling_factor=8,
        local_rope_theta=1e4,
        norm_eps=1e-6,
        tie_word_embeddings=False,
    )
    model = modeling.Qwen3(config, rngs=nnx.Rngs(0))
    return _from_nnx(model, Design(gate="apart", rotary=True), inputs)


def _arrays(size: Size, **mlp: tuple[int, ...]) -> dict[str, Any]:
    """A table, and layers that are stacked along a first axis."""
    shapes = dict(qkv=(size.width, 3 * size.width), out=(size.width, size.width), **mlp)
    first, *keys = jax.random.split(KEY, 1 + len(shapes))
    layers = {
        name: jax.random.normal(key, (size.depth, *shape)) / shape[-2] ** 0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return {"table": jax.random.normal(first, (size.vocabulary, size.width)), "layers": layers}


def _attend(x: jax.Array, layer: dict[str, jax.Array], heads: int) -> jax.Array:
    return attention(*jnp.split(normalize(x) @ layer["qkv"], 3, axis=-1), heads) @ layer["out"]


def scanned(size: Size) -> Model:
    """A dict of arrays, and a `scan` over its layers."""

    def block(x: jax.Array, layer: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        x += _attend(x, layer, size.heads)
        return x + jax.nn.gelu(normalize(x) @ layer["up"]) @ layer["down"], None

    def fn(params: Any, ids: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(block, params["table"][ids], params["layers"])
        return normalize(x) @ params["table"].T

    params = _arrays(size, up=(size.width, size.hidden), down=(size.hidden, size.width))
    return Model(fn, params, Design(qkv="qkv", tied=True))


def ragged(size: Size) -> Model:
    """A mixture of experts on `lax.ragged_dot`, as a dict of arrays."""

    def experts(x: jax.Array, layer: dict[str, jax.Array]) -> jax.Array:
        scores, chosen = jax.lax.top_k(x @ layer["router"], CHOSEN)
        order, counts = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
        hidden = jax.nn.gelu(jax.lax.ragged_dot(x[order // CHOSEN], layer["up"], counts))
        y = jax.lax.ragged_dot(hidden, layer["down"], counts)[jnp.argsort(order)]
        return jnp.einsum("tc,tcw->tw", jax.nn.softmax(scores), y.reshape(len(x), CHOSEN, -1))

    def fn(params: Any, ids: jax.Array) -> jax.Array:
        x = params["table"][ids]
        for layer in params["layers"]:
            x += _attend(x, layer, size.heads)
            x += experts(normalize(x).reshape(-1, size.width), layer).reshape(x.shape)
        return normalize(x) @ params["table"].T

    stack = (EXPERTS, size.width, size.width)
    params = _arrays(size, router=(size.width, EXPERTS), up=stack, down=stack)
    stacks = params["layers"]
    params["layers"] = [{name: w[i] for name, w in stacks.items()} for i in range(size.depth)]
    return Model(fn, params, Design(qkv="qkv", tied=True, experts=True, dense=False))


def equinox(size: Size) -> Model:
    """Equinox's layers, which take one example, and multiply as `weight @ x`."""
    import equinox as eqx

    def block(key: jax.Array) -> tuple[eqx.Module, ...]:
        first, second = jax.random.split(key)
        mixer = eqx.nn.MultiheadAttention(size.heads, size.width, key=first)
        mlp = eqx.nn.MLP(size.width, size.width, size.hidden, 1, jax.nn.gelu, key=second)
        return eqx.nn.LayerNorm(size.width), mixer, eqx.nn.LayerNorm(size.width), mlp

    def sequence(arrays: Any, ids: jax.Array) -> jax.Array:
        table, blocks, norm, head = eqx.combine(arrays, rest)
        x = jax.vmap(table)(ids)
        for first_norm, mixer, second_norm, mlp in blocks:
            h = jax.vmap(first_norm)(x)
            x += mixer(h, h, h)
            x += jax.vmap(mlp)(jax.vmap(second_norm)(x))
        return jax.vmap(head)(jax.vmap(norm)(x))

    first, last, *keys = jax.random.split(KEY, 2 + size.depth)
    table = eqx.nn.Embedding(size.vocabulary, size.width, key=first)
    head = eqx.nn.Linear(size.width, size.vocabulary, key=last)
    model = table, [block(key) for key in keys], eqx.nn.LayerNorm(size.width), head
    arrays, rest = eqx.partition(model, eqx.is_array)
    return Model(jax.vmap(sequence, (None, 0)), arrays, Design(layer_norm=True, bias=True))


def haiku(size: Size) -> Model:
    import haiku as hk

    def norm(x: jax.Array) -> jax.Array:
        return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)

    def forward(ids: jax.Array) -> jax.Array:
        x = hk.Embed(size.vocabulary, size.width)(ids)
        for _ in range(size.depth):
            h, init = norm(x), hk.initializers.VarianceScaling()
            x += hk.MultiHeadAttention(size.heads, size.width // size.heads, w_init=init)(h, h, h)
            x += hk.nets.MLP([size.hidden, size.width], activation=jax.nn.gelu)(norm(x))
        return hk.Linear(size.vocabulary)(norm(x))

    model = hk.without_apply_rng(hk.transform(forward))
    return Model(model.apply, model.init(KEY, TOKEN), Design(layer_norm=True, bias=True))


def keras(size: Size) -> Model:
    """Keras 3 on its JAX back end, whose variables are a list with no names."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(size.vocabulary, size.width)(ids)
    for _ in range(size.depth):
        h = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(size.heads, size.width // size.heads)(h, h)
        hidden = layers.Dense(size.hidden, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(size.width)(hidden)
    model = keras.Model(ids, layers.Dense(size.vocabulary)(layers.LayerNormalization()(x)))
    state = [v.value for v in model.non_trainable_variables]
    return Model(
        lambda params, ids: model.stateless_call(params, state, ids)[0],
        [v.value for v in model.trainable_variables],
        Design(layer_norm=True, bias=True),
    )


_FLAX = Design(bias=True, tied=True, mixer=True)


def _flax_size(size: Size) -> flax_models.Size:
    return flax_models.Size(size.vocabulary, size.width, size.heads, size.depth)


def flax_linen(size: Size) -> Model:
    """Flax's stock layers, scanned."""
    return _from_linen(flax_models.LinenTransformer(_flax_size(size)), _FLAX, _plainly)


def flax_nnx(size: Size) -> Model:
    model = flax_models.NnxTransformer(_flax_size(size), nnx.Rngs(0))
    return _from_nnx(model, _FLAX, lambda ids: {})


_BUILDERS = gemma, gemma_experts, ragged, gpt2, bonsai, scanned, equinox, haiku, keras
MODELS = {build.__name__: build for build in (*_BUILDERS, flax_linen, flax_nnx)}
