"""GGUF files written here by llama.cpp's own Python package."""

import json

import numpy as np
import pytest
import tokenizers

import jquant
from jquant.checkpoint import hub
from jquant.checkpoint.gguf import tokenizer
from jquant.checkpoint.reader import Checkpoint
from jquant.interop.gguf import vocabulary
from jquant.models.generation.tokenizer import Tokenizer
from tests import foreign_checkpoints as foreign
from tests import reference

gguf = pytest.importorskip("gguf")
Q8_0 = gguf.GGMLQuantizationType.Q8_0
TEXTS = ["Hello, world!", "  I'LL pay 12345.60 €\n\n\tnow ", "naïve 東京 🙂", "a<|im_end|> b's"]


def write(path, architecture, tensors, metadata=(), **options):
    """A tensor is floats, or a pair of bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(model, path, metadata=(), **options):
    """Writes a transformers model as llama.cpp's converter does, and rounds the model alike."""
    config, tensors = model.config, {}
    architecture = config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 1)
    for name, parameter in model.named_parameters():
        values = parameter.numpy()
        data = values + 1 if "gemma" in architecture and "norm" in name else values
        if values.ndim == 2:
            values[...] = gguf.dequantize(data := gguf.quantize(values, Q8_0), Q8_0)
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, 16, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = (
            (data, Q8_0) if data.ndim == 2 else data
        )
    keys = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": 32,
        **dict(metadata),
    }
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write(path, architecture, tensors, keys, **options)


YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=1e4)
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 16,
}


@pytest.mark.parametrize(
    ("model_type", "changes", "metadata"),
    [
        ("llama", dict(attention_bias=True), {}),
        ("qwen2", dict(tie_word_embeddings=True), {}),
        ("qwen3", dict(rope_parameters=YARN), YARN_KEYS),
    ],
)
def test_split_model_gives_transformers_logits(model_type, changes, metadata, tmp_path):
    model = foreign.tiny_model(tmp_path / "float", model_type, **changes)
    convert(model, tmp_path / "m.gguf", metadata, split_max_tensors=5)
    np.testing.assert_allclose(
        foreign.exact_logits(tmp_path), foreign.torch_logits(model), atol=2e-5
    )
    next(tmp_path.glob("m-00002-*")).unlink()
    with pytest.raises(FileNotFoundError, match="m-00002"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("model_type", ["gemma", "gemma2", "phi3"])
def test_other_architectures_get_their_state_dict(model_type, tmp_path):
    model = foreign.tiny_model(tmp_path / "float", model_type)
    tensors, expected = (
        Checkpoint(convert(model, tmp_path / "m.gguf")),
        dict(model.named_parameters()),
    )
    assert set(tensors) == set(expected)
    for name, tensor in tensors.items():
        values = tensor if isinstance(tensor, np.ndarray) else reference.decode(tensor)
        np.testing.assert_allclose(values, expected[name], atol=2e-7)


def test_unknown_architecture_keeps_its_names_and_stacks(tmp_path):
    data = gguf.quantize(reference.normal(3, 5, 64), Q8_0)
    path = write(tmp_path / "no-suffix", "novel", {"blk.0.experts.weight": (data, Q8_0)})
    with pytest.warns(UserWarning, match="keep their GGUF names"):
        experts = jquant.load(path)["blk.0.experts.weight"]
    np.testing.assert_array_equal(jquant.dequantize(experts), gguf.dequantize(data, Q8_0))


@pytest.mark.parametrize("key", ["expert_shared_count", "rope.dimension_count"])
def test_metadata_that_would_change_the_logits_is_refused(key, tmp_path):
    path = convert(foreign.tiny_model(tmp_path / "float"), tmp_path / "m.gguf", {key: 8})
    with pytest.raises(ValueError, match=f"llama.{key}=8"):
        jquant.load_model(path)


@pytest.mark.parametrize(
    "name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"]
)
def test_other_types_are_refused_by_name(name, tmp_path):
    kind = gguf.GGMLQuantizationType[name]
    data = np.zeros((2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with pytest.raises(ValueError, match=f"'output.weight' has the type {name},"):
        Checkpoint(write(tmp_path / "m.gguf", "llama", {"output.weight": (data, kind)}))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: data[:300], "header runs past"),
        (lambda data: data[:-100], "weight' runs past"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_damaged_file(damage, words, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(damage((foreign.vector("gguf-k-mixed") / "model.gguf").read_bytes()))
    with pytest.raises(OSError, match=rf"m\.gguf.*{words}"):
        Checkpoint(path)


def test_folder_of_several_models(tmp_path):
    for name in "a.gguf", "b.gguf":
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=r"a\.gguf, b\.gguf"):
        Checkpoint(tmp_path)


def test_hub_name_fetches_one_models_files(tmp_path, monkeypatch):
    asked = []

    def snapshot_download(repository, allow_patterns, **options):
        asked.append((repository, allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    (tmp_path / (file := "m-00001-of-00002.gguf")).touch()
    assert hub.weights_path(f"owner/name/{file}") == tmp_path / file
    assert asked == [("owner/name", ["m-*-of-*.gguf"])]
    with pytest.raises(FileNotFoundError, match=r"owner/name has no file other\.gguf"):
        hub.weights_path("owner/name/other.gguf")


def test_unknown_tokenizer_gives_way_to_one_beside_the_file(tmp_path):
    metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}
    checkpoint = Checkpoint(write(tmp_path / "m.gguf", "novel", {}, metadata))
    (tmp_path / "tokenizer.json").write_bytes(b"beside")
    with pytest.warns(UserWarning, match="'novel'"):
        assert checkpoint.files()["tokenizer.json"] == b"beside"


@pytest.mark.parametrize("own", [{}, {"chat_template": "b", "eos_token": "a"}])
def test_a_tokenizer_beside_the_file_keeps_its_template_and_stop_ids(own, tmp_path):
    tokens = ["a", "b", "<s>", "</s>", "<turn>"]
    keys = dict(model="gpt2", pre="novel", tokens=tokens, token_type=[1, 1, 3, 3, 3])
    keys |= dict(bos_token_id=2, eos_token_id=3, eot_token_id=4)
    metadata = {tokenizer.PREFIX + key: value for key, value in keys.items()}
    metadata["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}<turn>"
    checkpoint = Checkpoint(write(tmp_path / "m.gguf", "novel", {}, metadata))
    with pytest.warns(UserWarning, match="put its tokenizer.json beside"):
        checkpoint.files()
    beside = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    beside.add_special_tokens(tokens[2:])
    beside.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    with pytest.warns(UserWarning, match="uses the one beside"):
        ours = Tokenizer(checkpoint.files())
    assert ours.encode("ab", chat=None) == ([1] if own else [2, 0, 1, 4])
    assert ours.stop_ids() == ([0, 3, 4] if own else [3, 4])


@pytest.mark.parametrize(
    ("name", "bos", "want"),
    [
        *[(name, True, "I|'ll| pay| |123|45|!\n|ab東京") for name in ("falcon3", "pixtral")],
        ("smaug-bpe", False, "I|'ll| pay| |123|45|!\n|ab東京"),
        ("deepseek-llm", False, "I|'|ll| pay| |1|2|3|4|5|!|\n|ab|東京"),
        ("deepseek-coder", False, "I|'|ll| pay| |1|2|3|4|5|!|\n|ab|東京"),
        ("deepseek-v3", False, "I|'ll| pay| |123|45|!\n|ab|東京"),
    ],
)
def test_pre_tokenizers_by_name(name, bos, want):
    tokens = ["<s>", *tokenizers.pre_tokenizers.ByteLevel.alphabet()]
    keys = dict(model="gpt2", pre=name, tokens=tokens, merges=[], bos_token_id=0)
    files = tokenizer.to_files({tokenizer.PREFIX + key: value for key, value in keys.items()})
    ours, text = Tokenizer(files), want.replace("|", "")
    cuts = ours._tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == want
    assert ours.frame() == ([0] * bos, [])
    again = vocabulary.to_metadata(files, len(tokens))[tokenizer.PREFIX + "pre"]
    assert again == ("llama-bpe" if bos else name)
    # OLMo 2 spells its cuts the other way round.
    turned = files["tokenizer.json"].replace(
        b'"Isolated", "invert": false', b'"Removed", "invert": true'
    )
    assert turned != files["tokenizer.json"]
    if "deepseek" not in name:
        metadata = vocabulary.to_metadata(files | {"tokenizer.json": turned}, len(tokens))
        assert metadata[tokenizer.PREFIX + "pre"] == again


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("tokens", [1], "not a list of str"),
        ("scores", [0.0], "has 1 items"),
        ("eos_token_id", 999, "is 999"),
        ("merges", ["H x"], "'H x'"),
    ],
)
def test_a_damaged_vocabulary_is_named(key, value, cause, tmp_path):
    path = write(tmp_path / "m.gguf", "novel", {}, pieces() | {tokenizer.PREFIX + key: value})
    with pytest.raises(ValueError, match=rf"m\.gguf.*ggml\.{key} .*{cause}"):
        Checkpoint(path).files()


@pytest.fixture(scope="module")
def smol_files():
    return Checkpoint(hub.weights_path(foreign.SMOL)).files()


@pytest.mark.hub
def test_tokenizer_survives_gguf(smol_files):
    metadata = vocabulary.to_metadata(smol_files, 49152)
    assert metadata["tokenizer.ggml.pre"] == "smollm"
    original, rebuilt = Tokenizer(smol_files), Tokenizer(tokenizer.to_files(metadata))
    for text in TEXTS:
        ids = original.encode(text, chat=True)
        assert rebuilt.encode(text, chat=True) == ids
        assert list(rebuilt.decode(ids)) == list(original.decode(ids))
    assert set(original.stop_ids()) <= set(rebuilt.stop_ids())


def pieces():
    """A SentencePiece vocabulary, in which the order of the merges matters."""
    words = [*"▁Helowrd", "lo", "ll", "He", "llo", "▁He", "or", "▁w", "ld", "▁wor", "▁▁", "el"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "scores": [-float(index) for index in range(len(tokens))],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * len(words)],
        **{"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_phi3s_tokens_eat_spaces_both_ways():
    """As in llama.cpp, which knows the model by its name."""
    metadata = pieces() | {"general.name": "Phi-3 Mini"}
    (tokens := metadata["tokenizer.ggml.tokens"])[3] = "<|user|>"
    metadata["tokenizer.ggml.token_type"][3] = 3
    exported = vocabulary.to_metadata(tokenizer.to_files(metadata), len(tokens))
    del exported[tokenizer.OVERRIDES]
    for each in metadata, exported:
        ids = Tokenizer(tokenizer.to_files(each)).encode("<|user|>\nHello</s>\n", chat=False)
        assert [tokens[id_] for id_ in ids] == ["<s>", "<|user|>", "▁He", "llo", "</s>"]


def test_sentencepiece_merges_by_score_both_ways():
    tokens, files = pieces()["tokenizer.ggml.tokens"], tokenizer.to_files(pieces())
    again = tokenizer.to_files(vocabulary.to_metadata(files, len(tokens)))
    for text in map(Tokenizer, (files, again)):
        ids = text.encode("Hello world!", chat=False)
        assert [tokens[id_] for id_ in ids] == ["<s>", "▁He", "llo", "▁wor", "ld", "<0x21>"]
        assert "".join(text.decode(ids)) == "Hello world!"


@pytest.mark.hub
@pytest.mark.parametrize("splitter", ["gpt-2", "llama-bpe", "qwen2", "tekken", "deepseek-v3", None])
def test_tokenizers_agree_with_llama_cpp(splitter, smol_files, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python takes minutes to build")
    metadata = pieces()
    if splitter:
        metadata = vocabulary.to_metadata(smol_files, 49152) | {"tokenizer.ggml.pre": splitter}
        del metadata["tokenizer.ggml.add_bos_token"]
    path = write(tmp_path / "m.gguf", "llama", {}, metadata)
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=options, verbose=False)
    ours = Tokenizer(tokenizer.to_files(metadata))
    # SentencePiece's first space follows transformers, which adds none to a space or after a token.
    for text in [*TEXTS, "Hello</s>world"] if splitter else map(str.strip, TEXTS):
        assert ours.encode(text, chat=False) == peer.tokenize(text.encode(), True, True), text
