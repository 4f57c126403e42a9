"""Ids and text against transformers', for a folder and for the GGUF metadata made of it."""

import functools
import json
import pickle
import random

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from jquant.checkpoint import hub
from jquant.checkpoint.gguf.tokenizer import to_files
from jquant.checkpoint.reader import Checkpoint
from jquant.interop.gguf.vocabulary import to_metadata
from jquant.models.generation.tokenizer import Tokenizer
from tests.foreign_checkpoints import SMOL

CORPUS = ["The red door is  12 doors   down.\n\n1. I'll go, then 2345 é", " the other door\n"] * 4
PARTS = ["<s>", "</s>", "<unk>", "<|a|>", "<|b|>", "<x>", "<pad>", "<|endoftext|>", "door", "The"]
PARTS += [" ", " ", "  ", "\n", "\n\n", "\t", "12", "2345", "é", "e\u0301", "東", "🙂", "'ll", "▁"]
CLASSES = {
    "pieces": ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer"],
    "bytes": ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"],
}
MODEL_TYPES = {
    "pieces": ["llama", "mistral", "ministral"],
    "bytes": ["llama", "gpt2", "qwen2", "qwen3"],
}
TEMPLATE = "{{ bos_token }}<|a|> {{ messages[0].content }} {{ eos_token }}{{ tool_token }}\n"


@functools.cache
def trained(kind):
    pieces, tokenizer = kind == "pieces", tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if pieces else pre_tokenizers.ByteLevel()
    alphabet = [] if pieces else pre_tokenizers.ByteLevel.alphabet()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256 * pieces))]
    options = dict(special_tokens=first, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(**options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def random_tokenizer(kind, rng):
    pieces = kind == "pieces"
    options = dict(byte_fallback=True, fuse_unk=True, unk_token="<unk>") if pieces else {}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(*trained(kind), **options))
    if pieces:
        outward = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*outward, decoders.Strip(" ", 1, 0)])
        if scheme := rng.choice([None, "first", "always", "never"]):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        else:
            inward = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(inward)
    else:
        steps = [pre_tokenizers.Digits(True)] * rng.randrange(2) + [pre_tokenizers.ByteLevel(False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
    if frame := rng.choice([None, "<s> $A", "<s> $A", "<s> $A </s>", "</s> <s> $A"]):
        ids = [("<s>", 1), ("</s>", 2)]
        tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=ids)
    names = ["<unk>", "<s>", "</s>", "<|a|>"][: rng.randrange(5)]
    # tokenizers goes on printing a normalized spelling after a config has turned it off.
    fixed = {"normalized": False} if tokenizer.normalizer else {}
    tokenizer.add_tokens([AddedToken(**random_token(name, rng) | fixed) for name in names])
    return tokenizer


def random_token(content, rng):
    flags = "lstrip", "rstrip", "normalized", "special"
    return {"content": content, **{flag: rng.random() < 0.4 for flag in flags}}


def random_files(kind, rng):
    def some(**fields):
        return {key: value for key, value in fields.items() if rng.random() < 0.5}

    tokenizer, model_type = random_tokenizer(kind, rng), rng.choice(MODEL_TYPES[kind])
    names, size = ["<unk>", "<s>", "</s>", "<|a|>", "<|b|>"], len(trained(kind)[0])
    listed = dict(zip([0, 1, 2, size, size + 1], names, strict=True))
    settings = some(
        tokenizer_class=rng.choice([*CLASSES[kind], "PreTrainedTokenizerFast"]),
        added_tokens_decoder={i: random_token(name, rng) for i, name in listed.items()},
        bos_token="<s>",
        eos_token={"__type": "AddedToken", **random_token("</s>", rng)},
        unk_token=rng.choice(["<unk>", None]),
        pad_token="<pad>",
        tool_token="<x>",
        additional_special_tokens=["<|b|>"],
        legacy=rng.random() < 0.5,
        add_prefix_space=rng.random() < 0.5,
        add_bos_token=rng.random() < 0.5,
        add_eos_token=rng.random() < 0.5,
        split_special_tokens=rng.random() < 0.1,
    )
    if kind == "pieces" or rng.random() < 0.5:
        settings["tokenizer_class"] = rng.choice([*CLASSES[kind], "PreTrainedTokenizerFast"])
    if settings.get("tokenizer_class") == "CodeLlamaTokenizer":
        settings = {k: v for k, v in settings.items() if k not in ("unk_token", "add_prefix_space")}
    files = {"config.json": {"model_type": model_type, "eos_token_id": [2, 5, 6, 7]}}
    files["tokenizer_config.json"] = settings | {"chat_template": TEMPLATE}
    files |= some(**{"added_tokens.json": {"<|a|>": size, "<|b|>": size + 1}})
    files |= some(**{"special_tokens_map.json": {"pad_token": random_token("<|b|>", rng)}})
    files = {name: json.dumps(fields) for name, fields in files.items()}
    if model_type == "qwen2" and rng.random() < 0.5:
        vocabulary, merges = trained(kind)
        lines = "".join(f"{left} {right}\n" for left, right in merges)
        files |= {"vocab.json": json.dumps(vocabulary), "merges.txt": "#version: 0.2\n" + lines}
    else:
        files["tokenizer.json"] = tokenizer.to_str()
    return {name: text.encode() for name, text in files.items()}


def check_against(theirs, ours, rng):
    for _ in range(25):
        text = "".join(rng.choices(PARTS, k=rng.randrange(1, 8)))
        ids = theirs(text)["input_ids"]
        assert ours.tokens(text, framed=True) == ids, text
        chat = theirs.apply_chat_template(
            [dict(role="user", content=text)], add_generation_prompt=True
        )
        assert ours.encode(text, chat=True) == chat["input_ids"], text
        # Stray bytes, special tokens between bytes, and ids with no token.
        for _ in range(rng.randrange(4)):
            ids.insert(rng.randrange(len(ids) + 1), rng.randrange(len(theirs) + 2))
        assert "".join(ours.decode(ids)) == theirs.decode(ids, skip_special_tokens=True), ids


@pytest.mark.parametrize("kind", CLASSES)
def test_folders_and_their_gguf_files(kind, tmp_path):
    for seed in range(40):
        files = random_files(kind, rng := random.Random(seed))
        (folder := tmp_path / str(seed)).mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer(files)
        check_against(theirs, ours, rng)
        if kind == "bytes" and json.loads(files["tokenizer_config.json"]).get("add_prefix_space"):
            continue  # GGUF may have no name for it.
        model_type = json.loads(files["config.json"])["model_type"]
        model_type = "llama" if model_type in MODEL_TYPES["pieces"] else model_type
        config = {"config.json": json.dumps({"model_type": model_type}).encode()}
        exported = Tokenizer(to_files(to_metadata(files, len(theirs) + 2)) | config)
        check_against(theirs, exported, rng)
        assert exported.stop_ids() == ours.stop_ids()


@pytest.mark.hub
def test_a_real_folder_and_llama_cpps_file_of_it():
    files = Checkpoint(hub.weights_path(SMOL)).files()
    metadata = {k: v for k, v in to_metadata(files, 49152).items() if "jquant" not in k}
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    older = {name: content for name, content in files.items() if name != "tokenizer.json"}
    for each in files, to_files(metadata), older:
        check_against(theirs, Tokenizer(each), random.Random(0))


@pytest.mark.parametrize("kind", CLASSES)
def test_a_continuation_is_what_it_adds_to_the_prompt(kind):
    for seed in range(40):
        theirs = random_tokenizer(kind, rng := random.Random(seed))
        ours = Tokenizer({"tokenizer.json": theirs.to_str().encode()})
        for _ in range(20):
            prompt = theirs.encode("".join(rng.choices([*PARTS, "\ufffd"], k=rng.randrange(3)))).ids
            new = theirs.encode("".join(rng.choices(PARTS, k=3)), add_special_tokens=False).ids
            pieces = ours.decode(new, after=prompt)
            assert theirs.decode(prompt) + "".join(pieces) == theirs.decode(prompt + new)


def test_a_stray_byte_does_not_spoil_the_prompts_last_bytes():
    theirs = random_tokenizer("pieces", random.Random(0))
    ours = Tokenizer({"tokenizer.json": theirs.to_str().encode()})
    newline, lead, door = map(theirs.token_to_id, ["<0x0A>", "<0xE2>", "▁door"])
    assert list(ours.decode([lead, door, door], after=[newline])) == ["\ufffd door", " door"]


def test_an_older_pickle_gets_todays_tokenizer():
    files = random_files("pieces", random.Random(1))
    old = object.__new__(Tokenizer)
    vars(old).update(_files=files, _settings={})
    assert pickle.loads(pickle.dumps(old)).encode("a", None) == Tokenizer(files).encode("a", None)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"model": 3', "line 1"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": []}', "does not map ids"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"3": {}}}', "'content'"),
        ("tokenizer_config.json", b'{"eos_token": 2}', "2 is neither text"),
        ("special_tokens_map.json", b'{"additional_special_tokens": "ab"}', "not a list"),
        ("added_tokens.json", b'{"a": "b"}', "'b'"),
        ("vocab.json", b"[]", "expected a JSON object"),
        ("merges.txt", b"a c", "out of vocabulary"),
    ],
)
def test_a_damaged_file_is_named(name, content, cause):
    files = {"config.json": b'{"model_type": "gpt2"}', "vocab.json": b'{"a": 0}', "merges.txt": b""}
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        Tokenizer(files | {name: content})
