import json

import pytest
import tokenizers
import transformers

from jquant.models.generation.tokenizer import Tokenizer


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
    return Tokenizer({name: content.encode() for name, content in files.items()})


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
    assert text.encode("é<", chat=None) == text.tokens('user:"é<"!>')
    assert "".join(text.decode(text.encode("é<", chat=False))) == "é<"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("", "chat template .* made no text of .*Hello.* chat=False"),
        ("{% if messages[0].role == 'human' %}x{% endif %}", "made no text of .*'user'"),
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


@pytest.mark.parametrize(
    "template", ["{{ 1 // 0 }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", [{"a": 1}], 3]
)
def test_a_template_cannot_end_in_a_traceback(template):
    with pytest.raises(ValueError, match=r"chat.template"):
        byte_text(template).encode("Hello", chat=True)


def test_a_template_is_given_no_object_whose_methods_it_could_call(tmp_path):
    text = byte_text("{{ messages[0].file.touch() }}")
    with pytest.raises(ValueError, match="only what JSON can"):
        text.encode([{"role": "user", "content": "", "file": tmp_path / "made"}], chat=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("newer", [{}, {"added_tokens_decoder": {}}])
def test_messages_and_special_tokens_are_rendered_as_in_transformers(newer, tmp_path):
    template = "{{ messages | tojson(false, 1) }}{{ eos_token }}{{ bos_token }}"
    files = dict(byte_text()._files)
    settings = {"chat_template": {"default": template}, "eos_token": "!", **newer}
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    files["special_tokens_map.json"] = b'{"eos_token": "?", "bos_token": "#"}'
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    messages = [
        {"role": "user", "content": "é"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
        {"role": "assistant", "tool_calls": []},
    ]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    want = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(files).encode(messages, chat=None) == want


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizers_files_as_people_save_them(encoding):
    files = byte_text()._files | {
        "chat_template.jinja": b"{{ eos_token }}\r\n{{ messages[0].content }}"
    }
    text = Tokenizer({name: content.decode().encode(encoding) for name, content in files.items()})
    assert text.encode("é", chat=None) == text.tokens("!\né")


def test_a_prompt_far_past_the_context_is_never_tokenized_whole(monkeypatch):
    tokenizer, lengths = byte_text("{{ messages[0].content }}"), []
    tokens = tokenizer.tokens
    monkeypatch.setattr(tokenizer, "tokens", lambda text: lengths.append(len(text)) or tokens(text))
    for chat in False, True:
        with pytest.raises(ValueError, match="context of 100000"):
            tokenizer.encode("word " * 10**6, chat, context=100_000)
        with pytest.raises(ValueError, match="at most 8,388,608 bytes"):
            tokenizer.encode("é" * 5 * 10**6, chat, context=100_000)
    assert sum(lengths) < 300_000


def test_a_prompt_that_fills_a_long_context_is_taken(monkeypatch):
    monkeypatch.setattr("jquant.utils.limits.PROMPT_BYTES", 1000)
    assert len(byte_text().encode("word " * 30_000, False, context=150_000)) == 150_000
