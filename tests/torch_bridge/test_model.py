import copy
import io
import logging
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import jquant
from jquant.array import to_plain
from tests.reference import decode, normal, relative_error
from torch_bridge import QuantEmbedding, QuantLinear, quantize_model, to_jax


def modules(**children):
    torch.manual_seed(0)
    return nn.ModuleDict({name: make() for name, make in children.items()})


def dense():
    return nn.Linear(64, 64)


def tied():
    model = modules(head=lambda: nn.Linear(64, 256, False), embed=lambda: nn.Embedding(256, 64, 1))
    model.head.weight = model.embed.weight
    return model


def rules(*pairs):
    return {"rules": [{"match": match, "scheme": scheme} for match, scheme in pairs]}


def values(layer):
    """The layer's weight, by the reference decoder."""
    return decode(to_plain(to_jax(layer.weight)))


X = torch.from_numpy(normal(3, 64))


def test_rules_choose_layers_and_are_logged(caplog):
    model = modules(gate=dense, gate_proj=dense, up=dense)
    with caplog.at_level(logging.INFO, "torch_bridge"):
        assert quantize_model(model, rules(("gate", "int8"), ("up", None))) is model
    assert [type(layer) for layer in model.values()] == [QuantLinear, nn.Linear, nn.Linear]
    assert caplog.messages == [
        "gate: int8-g32-sym (rule 'gate')",
        "gate_proj: float (no rule)",
        "up: float (rule 'up')",
    ]
    with pytest.raises(ValueError, match="Did you mean 'gate_proj'"):
        quantize_model(model, rules(("gate_prj", "int8")))


def test_a_lone_layer_is_converted_in_place_and_keeps_its_hooks():
    layer, calls = dense().eval(), []
    want = layer(X).detach()
    layer.register_forward_hook(lambda *_: calls.append(1))
    quantize_model(layer, "int8")
    assert relative_error(layer(X).detach(), want) < 0.01
    assert (type(layer), layer.training, calls) == (QuantLinear, False, [1])


@pytest.mark.parametrize("outputs", [64, 256])
def test_conv1d_is_used_the_right_way_round(outputs):
    layer = Conv1D(outputs, 64)
    want = layer(X).detach()
    quantize_model(layer, "int8")
    assert layer.weight.shape == (64, outputs)
    assert relative_error(layer(X).detach(), want) < 0.01


def test_ties_survive_everything():
    model = quantize_model(tied(), rules(("embed", "int8"), ("*", "int4")))
    assert isinstance(model.embed, QuantEmbedding)
    assert str(model.head.scheme) == "int8-g32-sym"
    assert not model.embed(torch.tensor([1])).any(), "the padding row"
    model.load_state_dict(model.state_dict())
    model.load_state_dict(tied().state_dict(), assign=True)
    for twin in model, copy.deepcopy(model).half(), copy.deepcopy(model).to("meta"):
        assert twin.head.weight is twin.embed.weight
        assert sum(buffer.nbytes for buffer in twin.buffers()) == 256 * 64 * 8.5 / 8
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    assert len(file.getvalue()) < 1.5 * 256 * 64


def test_rules_that_disagree_about_a_tie():
    with pytest.raises(ValueError, match="tied"):
        quantize_model(tied(), rules(("embed", "int8"), ("head", "int4")))


def test_weights_go_from_small_to_large_and_are_freed_at_once(monkeypatch):
    from torch_bridge import jax_arrays

    model = modules(large=lambda: nn.Linear(64, 256), a=dense, b=dense)
    floats = {name: weakref.ref(layer.weight.untyped_storage()) for name, layer in model.items()}
    seen, quantize = [], jax_arrays.quantize

    def spy(name, *args):
        seen.append((name, sorted(name for name, storage in floats.items() if storage())))
        return quantize(name, *args)

    monkeypatch.setattr(jax_arrays, "quantize", spy)
    quantize_model(model, "int8")
    assert seen == [("a", ["a", "b", "large"]), ("b", ["b", "large"]), ("large", ["large"])]
    assert floats["large"]() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_float_state_is_quantized_on_the_way_in(dtype):
    source = dense().to(dtype)
    with torch.device("meta"):
        layer = quantize_model(dense().to(dtype), "int8")
    layer.load_state_dict(source.state_dict(), assign=True)
    assert relative_error(values(layer), source.weight.detach().float()) < 0.01
    assert np.array_equal(values(layer), values(quantize_model(source, "int8")))


@pytest.mark.parametrize("rounding", ["ties-to-even", "stochastic"])
def test_codes_equal_flax(rounding):
    config = {"rules": [{"match": "*", "scheme": "int4", "rounding": rounding}]}
    model = modules(layers=lambda: nn.ModuleList([dense()]))
    kernel = model.layers[0].weight.detach().numpy().T.copy()
    want = jquant.quantize_tree({"layers_0": {"kernel": kernel}}, config)["layers_0"]["kernel"]
    got = to_jax(quantize_model(model, config).layers[0].weight)
    assert np.array_equal(got.codes, want.codes)
    assert np.array_equal(got.scale, want.scale)


def test_a_strided_weight():
    big, layer = torch.from_numpy(normal(128, 64)), QuantLinear(64, 64, scheme="int8")
    for weight in big[::2], big[:64].T:
        layer.weight = weight
        strided = values(layer)
        layer.weight = weight.contiguous()
        assert np.array_equal(strided, values(layer))


def test_nan_names_the_layer():
    model = modules(up=dense)
    model.up.weight.data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"up: .*nan"):
        quantize_model(model, "int8")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Embedding(64, 64, max_norm=1.0), "max_norm"),
        (lambda: nn.utils.parametrizations.weight_norm(dense()), "computed"),
        (lambda: nn.LazyLinear(64), "lazy"),
    ],
)
def test_refusals_come_before_any_change(make, cause):
    model = modules(fine=dense, odd=make)
    with pytest.raises(ValueError, match=f"odd: .*{cause}"):
        quantize_model(model, "int8")
    assert type(model.fine) is nn.Linear


def test_a_weight_that_another_module_holds_is_refused():
    model = modules(fine=dense)
    model.extra = model.fine.weight
    with pytest.raises(ValueError, match="also extra"):
        quantize_model(model, "int8")


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(8, 24, 5, padding=2, padding_mode="reflect"), (2, 8, 9)),
        (lambda: nn.Conv2d(8, 24, (3, 2), stride=2, groups=2), (2, 8, 9, 7)),
    ],
)
def test_a_convolution_that_a_rule_names(make, shape):
    model, x = modules(conv=make, fc=dense), torch.from_numpy(normal(*shape))
    twin, config = copy.deepcopy(model), rules(("conv", "int4"), ("*", "int8"))
    quantize_model(model, config)
    kernel = twin.conv.weight.data
    kernel.copy_(torch.from_numpy(values(model.conv)).view_as(kernel))
    assert 0.01 < relative_error(kernel, modules(conv=make).conv.weight.detach()) < 0.15
    with torch.device("meta"):
        loaded = quantize_model(modules(conv=make, fc=dense), config)
    loaded.load_state_dict(model.state_dict(), assign=True)
    program = torch.export.export(model.conv, (x,))
    assert torch.ops.jquant.decode.default in [node.target for node in program.graph.nodes]
    (restored := copy.deepcopy(model.conv)).to_float()
    assert repr(restored) == repr(twin.conv)
    for variant in model.conv, loaded.conv, program.module(), restored:
        assert relative_error(variant(x).detach(), twin.conv(x).detach()) < 1e-5


def test_large_weights_that_stay_float_get_one_warning():
    parts = dict(conv=lambda: nn.Conv1d(64, 64, 4), attention=lambda: nn.MultiheadAttention(64, 2))
    with pytest.warns(UserWarning, match="87% .* is conv: a convolution.* all 2") as said:
        model = quantize_model(modules(**parts), "int8")
    assert (len(said), type(model.conv)) == (1, nn.Conv1d)
    with warnings.catch_warnings(action="error"):
        quantize_model(model, rules(("conv", None), ("*.in_proj_weight", None), ("*", "int8")))


def test_a_second_conversion():
    model = quantize_model(modules(up=dense), "int8")
    assert quantize_model(model, "int8", precision="fast").up.precision == "fast"
    with pytest.raises(ValueError, match="int8-g32-sym already"):
        quantize_model(model, "int4")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 8


def test_a_subclass_keeps_its_forward():
    layer, ids = Scaled(64, 64), torch.tensor([5, 2])
    want = layer(ids).detach()
    file = io.BytesIO()
    torch.save(quantize_model(layer, "int8"), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(loaded, QuantEmbedding)
    assert relative_error(loaded(ids), want) < 0.01


def test_attention_that_reads_the_weight_itself():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval()
    x = torch.from_numpy(normal(2, 5, 64))
    with torch.inference_mode():
        want = model(x)
    with pytest.warns(UserWarning, match="in_proj_weight"):
        quantize_model(model, "int8")
    assert isinstance(model.self_attn.out_proj, QuantLinear)
    with torch.inference_mode():
        got = model(x)
    assert 1e-5 < relative_error(got, want) < 0.01
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for variant in model, compiled, torch.export.export(model, (x,)).module():
        assert relative_error(variant(x).detach(), got) < 1e-5
