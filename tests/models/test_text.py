import json

import pytest
import tokenizers

from jquant.models.text import Text


def byte_text(template=None):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    settings = {"chat_template": template, "eos_token": {"content": "!"}}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    files["generation_config.json"] = '{"eos_token_id": [7, 9]}'
    return Text({name: content.encode() for name, content in files.items()})


def test_streaming_never_splits_a_character():
    text = byte_text()
    ids = text.encode("é 日本", chat=None)
    assert list(text.decode(ids)) == ["é", " ", "日", "本"]
    assert "".join(text.decode(ids[:-1])) == "é 日\N{REPLACEMENT CHARACTER}"
    assert text.stop_ids() == [0, 7, 9]


def test_chat_templates():
    text = byte_text(
        "{% for m in messages %}{% generation %}{{ m.role }}:{{ m.content | tojson }}"
        "{% endgeneration %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    assert "".join(text.decode(text.encode("é<", chat=None))) == 'user:"é<"!>'
    assert "".join(text.decode(text.encode("é<", chat=False))) == "é<"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_templates_that_fail(template, message):
    with pytest.raises(ValueError, match=message):
        byte_text(template).encode("Hello", chat=True)


@pytest.mark.parametrize(
    "prompt", [None, b"x", [1], {"role": "user", "content": "x"}, "caf\udce9"], ids=ascii
)
def test_what_is_not_a_prompt(prompt):
    with pytest.raises(ValueError, match="prompt"):
        byte_text("{{ messages }}").encode(prompt, chat=None)
