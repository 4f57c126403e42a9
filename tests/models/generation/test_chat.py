"""Text: stop strings, the template's arguments, and chats. Each letter is a token."""

import copy
import io
import json
import runpy
import signal
from pathlib import Path

import pytest
import tokenizers
import transformers

import jquant
from jquant.models.generation import steps
from jquant.models.generation.batching import Batch
from jquant.models.placement.offload_store import OffloadStore
from tests.tiny_models import greedy, letter_tokenizer, save_tiny

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    "{% endfor %}[a]{{ '?' if enable_thinking is false }}"
)


def with_tokenizer(folder, template=TEMPLATE, **options):
    reference, tokenizer = save_tiny(folder, num_hidden_layers=1, **options), letter_tokenizer()
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return jquant.load_model(folder), reference, folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("letters"))


def answer_to(tiny, messages, count):
    """By transformers, whose tokenizer would put spaces between the letters."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny[2])
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    return "".join(tokenizer.convert_ids_to_tokens(greedy(tiny[1], ids, count))).partition('"')[0]


def user(text):
    return {"role": "user", "content": text}


def test_ids_and_text(tiny):
    lm = tiny[0]
    assert lm.stop_ids == [2]
    assert lm.encode("Hi", chat=False) == [ord(letter) - 32 for letter in "Hi"]
    assert lm.decode([*lm.encode("Hi"), -1]) == "[u]Hi[a]"
    template = {"enable_thinking": False, "tools": [{"name": "f"}]}
    assert lm.decode(lm.encode("Hi", template=template)) == '[{"name": "f"}][u]Hi[a]?'
    want = lm.generate('[{"name": "f"}][u]Hi[a]?', 8, chat=False)
    assert lm.generate("Hi", 8, template=template) == want != lm.generate("Hi", 8)
    assert lm.chat(template=template).send("Hi", 8) == want
    with pytest.warns(UserWarning, match="takes no 'enable_thinkng'"):
        lm.encode("Hi", template={"enable_thinkng": False})


def test_tools_choose_their_own_template(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "{{ tools }}"}]
    lm = with_tokenizer(tmp_path, named)[0]
    transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).save_pretrained(tmp_path)
    jquant.load_model(tmp_path).save(tmp_path / "again")  # By now, each has a file of its own.
    for each in lm, jquant.load_model(tmp_path / "again"):
        texts = [each.decode(each.encode("", template=t)) for t in (None, {"tools": [1]})]
        assert texts == ["a", "[1]"]


def test_stop_strings_span_tokens_and_are_never_streamed(tiny):
    lm, whole = tiny[0], answer_to(tiny, [user("Hello")], 16)
    assert len(whole) == 16
    for stop in [whole[5:8]], [whole[2:4] + "é", whole[9:12]], [whole[-2:] + "é"], [whole[:2]]:
        want = whole[: min((whole.find(each) for each in stop if each in whole), default=None)]
        assert "".join(lm.stream("Hello", 16, stop=stop)) == want
        assert lm.generate(["Hello"] * 2, [16, 1], stop=stop) == [want, whole[:1]]
    assert lm.generate("Hello", 16, stop=whole[5:8]) == whole.partition(whole[5:8])[0]


@pytest.fixture
def read(monkeypatch):
    """How many tokens each prefill was given."""
    counts, call = [], Batch._call

    def watched(self, step, cache, work, history):
        counts.extend([int((work.ids >= 0).sum())] if step is steps.prefill else [])
        return call(self, step, cache, work, history)

    monkeypatch.setattr(Batch, "_call", watched)
    return counts


def test_a_chat_reads_only_what_is_new_even_after_an_edit(tiny, read):
    chat = tiny[0].chat("Be brief.")
    assert len(answer_to(tiny, [*chat.messages, user("Hello")], 6)) < 6  # It ends at its stop id.
    for text in "Hello", "Why?", "edit", "Go on":
        if text == "edit":
            chat.messages[3]["content"] = "Who?"
        want = answer_to(tiny, [*chat.messages, user(text)], 6)
        assert chat.send(text, 6) == want
        assert chat.messages[-2:] == [user(text), {"role": "assistant", "content": want}]
    # The last token of an answer that reached its limit was never read.
    new = ["[s]Be brief.[u]Hello[a]", "[u]Why?[a]", "o?[a]......[u]edit[a]", ".[u]Go on[a]"]
    assert read == list(map(len, new))


def test_an_answer_that_is_left_early_is_kept_so_far(tiny, monkeypatch):
    chat, call = tiny[0].chat(), Batch._call
    first = next(pieces := chat.stream("Hello", 9))
    assert chat.send("Why?", 4) == answer_to(tiny, chat.messages[:3], 4)
    assert (chat.messages[1]["content"], list(pieces)) == (first, [])

    def interrupted(*args):
        call(*args)  # It takes the cache with it.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "_call", interrupted)
        with pytest.raises(KeyboardInterrupt):
            chat.send("Stop")
    assert chat.send("Go on", 4) == answer_to(tiny, chat.messages[:-1], 4)


def test_a_copy_of_a_chat_and_new_parameters_start_a_new_cache(tiny, read, monkeypatch):
    (chat := tiny[0].chat()).send("Hello", 2)
    assert copy.copy(chat).send("Why?", 4) == answer_to(tiny, [*chat.messages, user("Why?")], 4)
    monkeypatch.setattr(tiny[0], "params", dict(tiny[0].params))
    chat.send("Why?", 4)
    assert read[1:] == [len(tiny[0].encode(chat.messages[:3]))] * 2


def test_ctrl_c_reaches_the_caller_through_offloaded_weights(tiny, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    chat = jquant.load_model(tiny[2], offload=tmp_path).chat()
    with monkeypatch.context() as patch:
        patch.setattr(OffloadStore, "stream", interrupt)
        with pytest.raises(KeyboardInterrupt):
            chat.send("Hello")
    assert chat.send("Why?", 4) == answer_to(tiny, chat.messages[:3], 4)


def test_a_full_context_is_said_and_loses_nothing(tiny):
    chat = tiny[0].chat()
    with pytest.warns(UserWarning, match="cuts this answer short"):
        assert len(chat.send("a" * 247)) == 3
    before = list(chat.messages)
    with pytest.raises(ValueError, match=r"context is full.* 264 tokens.* holds 256"):
        chat.send("Hi")
    assert chat.messages == before
    chat.messages.clear()
    assert chat.send("Hi", 4) == answer_to(tiny, [user("Hi")], 4)


def test_a_chat_grows_its_cache_and_follows_a_rotation_that_changes(tmp_path, monkeypatch, read):
    monkeypatch.setattr("jquant.models.generation.chat._FIRST_SLOTS", 1)
    rope = dict(rope_type="longrope", original_max_position_embeddings=80, rope_theta=1e4)
    rope |= dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    tiny = with_tokenizer(tmp_path, rope_parameters=rope, max_position_embeddings=1024)
    chat = tiny[0].chat()
    for text in "Hello", "Why? " * 80, "Go on " * 20:
        assert chat.send(text, 3) == answer_to(tiny, chat.messages[:-1], 3)
    assert sum(read) == 11 + (11 + 3 + 406) + (1 + 126)

    # The rotation may also change within an answer.
    chat = tiny[0].chat()
    for text, count in ("a" * 70, 9), ("Go on", 3):
        assert chat.send(text, count) == answer_to(tiny, chat.messages[:-1], count)
    prompts = [list(range(length)) for length in (76, 80, 81)]
    want = [greedy(tiny[1], prompt, 9) for prompt in prompts]
    assert tiny[0].generate_ids(prompts, 9).tolist() == want


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate("a", stop=[2]), "stop must be a string"),
        (lambda lm: lm.stream("a", stop=""), "none empty"),
        (lambda lm: lm.encode("a", template="{{ x }}"), "takes a dict"),
        (lambda lm: lm.encode("a", template={"tools": [print]}), "only what JSON can"),
        (lambda lm: lm.encode("a", chat=False, template={"tools": []}), "no effect"),
        (lambda lm: lm.decode([[1]]), "ids must list"),
        (lambda lm: lm.decode([96]), "token id 96"),
        (lambda lm: lm.chat(3), "system must be text"),
        (lambda lm: lm.chat().stream(None), "takes text"),
        (lambda lm: lm.chat().stream("a", top_k=3), "Give a temperature"),
    ],
)
def test_mistakes(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny[0])


def test_the_speculative_example_gives_the_greedy_answer_in_fewer_steps(tiny, monkeypatch):
    models = ["--model", str(tiny[2]), "--draft", str(tiny[2]), "--quant", "int8", "int4"]
    monkeypatch.setattr("sys.argv", ["", *models, "--prompt", "Hello", "--tokens", "40"])
    results = runpy.run_path(str(Path(__file__).parents[3] / "examples/speculative.py"))
    assert results["answer"] == results["plain"]
    assert 40 / 4 < results["rounds"] < 30  # Some guesses were right, and some wrong.


class Typed(io.StringIO):
    def isatty(self):
        return True


def test_the_command_reads_a_pipe(tiny, run, monkeypatch):
    chat = tiny[0].chat("S")
    want = [chat.send("Hello", 5), chat.send("Why?", 5), tiny[0].chat("S").send("Why?", 5)]
    lines = "Hello\r\n\r\nWhy?\n/clear\nWhy?\n" + "a" * 300
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode("utf-8-sig"))))
    status, out, err = run("chat", tiny[2], "--system", "S", "-n", 5)
    assert (status, out) == (1, "".join(f"{each}\n" for each in want))
    assert "context of 256 tokens is full" in err
    assert err.count("Cut at 5 tokens") == 3


def test_ctrl_c_stops_an_answer_and_not_the_chat(tiny, run, monkeypatch):
    admit, signals = Batch._admit, [signal.SIGINT]

    def interrupted_once(*args):
        while signals:
            signal.raise_signal(signals.pop())
        return admit(*args)

    monkeypatch.setattr(Batch, "_admit", interrupted_once)
    monkeypatch.setattr("sys.stdin", Typed(f"Hello\n{'a' * 300}\nWhy?\n"))
    status, out, err = run("chat", tiny[2], "-n", 5)
    cut = answer_to(tiny, [user("Hello")], 1)
    rest = answer_to(tiny, [user("Hello"), {"role": "assistant", "content": cut}, user("Why?")], 5)
    assert (status, out) == (0, f"\n> {cut}\n\n> \n> {rest}\n\n> \n")
    assert "is full" in err
    assert len(rest) < 5
    assert "Cut at" not in err
