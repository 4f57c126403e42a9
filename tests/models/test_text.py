"""A whole model with a SentencePiece tokenizer: its answers, and its calibration windows."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders

import jquant
from jquant.bench.accuracy import evaluation_windows
from jquant.checkpoint.reader import Checkpoint
from jquant.models.calibration import calibrate, texts
from jquant.models.generation.tokenizer import Tokenizer
from tests.tiny_models import greedy, letter_tokenizer, save_tiny

WORDS = [f"▁w{number}" for number in range(93)]
TEXT = " ".join(word[1:] for word in WORDS * 50)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    reference = save_tiny(folder, num_hidden_layers=1, max_position_embeddings=32)
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    frame = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = frame
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    return folder, jquant.load_model(folder), reference, tokenizer


@pytest.mark.parametrize("prompt", ["w5 w7", ""])
def test_a_continuation_keeps_its_first_space_and_an_answer_has_none(tiny, prompt, run):
    folder, lm, reference, tokenizer = tiny
    new = greedy(reference, ids := tokenizer.encode(prompt).ids, 4)
    want = tokenizer.decode(ids + new).removeprefix(prompt)
    assert want.count("w") == 4
    assert lm.generate(prompt, 4, chat=False) == "".join(lm.stream(prompt, 4, chat=False)) == want
    assert lm.generate([prompt], 4) == ["".join(lm.stream(prompt, 4))] == [tokenizer.decode(new)]
    assert run("generate", folder, "-p", prompt, "-n", "4", "--no-chat")[1] == want + "\n"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, r"A prompt is a string.*got \[\]"),
        ([{"role": "user", "content": 3}], {}, "must be text"),
        ("w1", {"chat": "no"}, "chat must be True, False or None"),
        ("w1 " * 10**5, {}, "context of 32"),
    ],
    ids=["no prompt", "content", "chat", "long"],
)
def test_bad_prompts(tiny, prompt, options, message):
    for call in tiny[1].generate, tiny[1].stream:
        with pytest.raises(ValueError, match=message):
            call(prompt, 1, **options)


def test_an_empty_prompt_with_no_bos():
    with pytest.raises(ValueError, match="prompt '' is empty"):
        Tokenizer({"tokenizer.json": letter_tokenizer().to_str().encode()}).encode("", None)


def test_every_window_begins_with_bos(tiny, monkeypatch):
    folder, lm, _, tokenizer = tiny
    monkeypatch.setattr(calibrate, "_writer", lambda *_: lm)
    for corpus in [TEXT], "self":
        windows = calibrate.calibration_windows(corpus, lm._model, Checkpoint(folder))
        assert windows.shape == (32, 32)
        assert (windows[:, 0] == 1).all()
        assert len(set(windows[:, 1])) > 2
    ids = np.reshape(tokenizer.encode(TEXT).ids[1:15], (2, 7))
    assert evaluation_windows(lm, [TEXT], 2, 8).tolist() == [[1, *row] for row in ids]


@pytest.mark.parametrize(("template", "start"), [("{{ bos_token }}", [3]), ("", [])])
def test_bos_may_come_from_the_chat_template_alone(template, start):
    settings = json.dumps({"bos_token": "#", "chat_template": template}).encode()
    files = {"tokenizer.json": letter_tokenizer().to_str().encode()}
    tokenizer = Tokenizer(files | {"tokenizer_config.json": settings})
    assert texts.text_windows(["a" * 99], tokenizer, 4)[0].tolist() == [*start, 65, 65, 65, 65][:4]
