import json

import pytest

import jquant
from jquant import QuantConfig, Scheme
from jquant.config.assign import Layer, assign
from jquant.config.config import as_config
from tests.reference import normal

CLEAN = {
    "rules": [
        {"match": "*.embed_tokens", "scheme": "int8-g32-sym"},
        {"match": "*.layers.0.*", "scheme": None},
        {"match": "*", "scheme": "nf4-g32-sym", "method": "minmax"},
    ]
}


def config(*rules):
    return QuantConfig.from_dict({"rules": [{"match": m, "scheme": s} for m, s in rules]})


def test_the_first_match_wins_in_either_frameworks_spelling():
    rules = QuantConfig.from_dict(CLEAN)
    assert rules.to_dict() == CLEAN
    assert rules.scheme_for("embed_tokens", kind="embedding") == Scheme.parse("int8")
    assert rules.scheme_for("model.layers.0.mlp") is rules.scheme_for("layers_0.mlp") is None
    assert rules.scheme_for("model.layers.1.mlp").method == "minmax"


def test_names_that_contain_each_other():
    rules = config(("*.gate", "int8"), ("*.layers.1.*", "int8"))
    names = ["m.gate", "m.gate_proj", "m.up_gate", "m.layers.1.up", "m.layers.10.up"]
    assert [name for name in names if rules.scheme_for(name)] == ["m.gate", "m.layers.1.up"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(encoding, tmp_path):
    text = json.dumps(CLEAN, indent=2).replace("\n", "\r\n").replace("nf4", "NF4")
    (path := tmp_path / "rules.json").write_bytes(text.replace("minmax", "MinMax").encode(encoding))
    for form in path, str(path), json.dumps(CLEAN), CLEAN:
        assert as_config(form).to_dict() == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n  // int4\n  "rules": []}', "line 2, column 3"),
        ('{"rules": [\n{"match": "*", "scheme": "int4"},\n]}', "line [23], column"),
        ('{"rule": []}', "Did you mean 'rules'"),
        ('{"rules": []}', "one or more rules"),
        ('{"rules": [{"match": "*", "schema": "int4"}]}', "rule 1: .*Did you mean 'scheme'"),
        ('{"rules": [{"match": "*"}]}', "'scheme' is missing"),
        ('{"rules": [{"match": "*", "scheme": "int4", "scheme": "int8"}]}', "given twice"),
        ('{"rules": [{"match": "*", "scheme": null, "method": "minmax"}]}', "no effect"),
        ("\n", "it is empty"),
        ("[]", "expected a JSON object"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (path := tmp_path / "rules.json").write_text(text)
    with pytest.raises(ValueError, match=f"rules.json: .*{message}"):
        QuantConfig.from_file(path)


def test_rules_with_no_effect():
    layers = [Layer("mlp.up_proj", "linear"), Layer("mlp.down_proj", "linear")]
    with pytest.raises(ValueError, match=r"'\*.up_prj' matches no.*Did you mean 'mlp.up_proj'"):
        assign(config(("*.up_prj", "int4")), layers)
    with pytest.warns(UserWarning, match=r"take its layers. Move it up"):
        assign(config(("*", "int4"), ("*.up_proj", "int8")), layers)


def test_a_tied_head_follows_the_embedding():
    layers = [Layer("embed", "embedding"), Layer("head", "linear", tied_to="embed")]
    schemes = assign(config(("embed", "int8"), ("*", "int4")), layers)
    assert schemes == dict.fromkeys(["embed", "head"], Scheme.parse("int8"))
    with pytest.warns(UserWarning, match="follows its rule"):
        assert assign(config(("head", "int8"), ("*", "int4")), layers)["head"].bits == 4
    with pytest.raises(ValueError, match="embed and head are tied"):
        assign(config(("embed", "int8"), ("head", "int4")), layers)


def test_a_rule_cannot_split_a_scanned_stack():
    tree = {"params": {"layers": {"up": {"kernel": normal(3, 32, 16)}}}}
    with pytest.raises(ValueError, match=r"would split layers.up"):
        jquant.quantize_tree(tree, config(("*.layers.0.*", None), ("*", "int4")))


def test_a_bad_weight_is_named():
    tree = {"params": {"block_2": {"up": {"kernel": normal(32, 16) * float("inf")}}}}
    with pytest.raises(ValueError, match=r"block_2.up: .*inf"):
        jquant.quantize_tree(tree, "int4")
