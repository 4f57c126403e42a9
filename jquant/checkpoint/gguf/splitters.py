"""How text is cut before byte-level BPE, which GGUF gives only by a name."""

from typing import Any, NamedTuple


class Splitter(NamedTuple):
    """A pre-tokenizer, and what goes with it.

    Attributes:
        patterns: Each cuts the pieces of the last; none for GPT-2's own.
        digits: Whether each digit is then cut off.
        whole_words: Whether a piece that is a token skips the merges.
        composed: Whether the text is first put in Unicode's NFC form.
        bos: Whether a text begins with the BOS token, where the file does not say.
        tokenizer_class: The one that such a model's folder names for transformers.
    """

    patterns: tuple[str, ...] = ()
    digits: bool = False
    whole_words: bool = False
    composed: bool = False
    bos: bool = False
    tokenizer_class: str = "PreTrainedTokenizerFast"

    def steps(self, prefixed: bool = False) -> list[dict[str, Any]]:
        """The pre-tokenizers of tokenizer.json."""
        splits: list[dict[str, Any]] = [
            dict(type="Split", pattern={"Regex": pattern}, behavior="Isolated", invert=False)
            for pattern in self.patterns
        ]
        digits = {"type": "Digits", "individual_digits": True}
        bytewise = dict(
            type="ByteLevel", add_prefix_space=prefixed, trim_offsets=False, use_regex=not splits
        )
        return [*splits, *[digits] * self.digits, bytewise]

    def fields(self, prefixed: bool = False) -> dict[str, Any]:
        """Those of tokenizer.json that stand between text and the vocabulary."""
        return {
            "normalizer": {"type": "NFC"} if self.composed else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self.steps(prefixed)},
            "decoder": self.steps()[-1],
        }


_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDING}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = Splitter((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), whole_words=True, bos=True)
_QWEN2 = Splitter((_WORDS.replace("DIGITS", r"\p{N}"),), composed=True)

# DeepSeek's patterns spell out their classes, in the characters themselves.
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = "[\r\n]", rf"\s?[{_CASED_LETTERS}]+", rf"\s?[{_PUNCTUATION}]+", r"\s+$", _ASIAN
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)

# An export takes the first name that fits.
SPLITTERS = {
    "gpt-2": Splitter(),
    "smollm": Splitter(digits=True, tokenizer_class="GPT2Tokenizer"),
    **dict.fromkeys(["refact", "starcoder"], Splitter(digits=True)),
    "gpt-4o": Splitter((_O200K,), whole_words=True),
    "tekken": Splitter((_TEKKEN,), whole_words=True, bos=True),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"], _LLAMA3),
    **dict.fromkeys(["smaug-bpe", "dbrx"], Splitter(_LLAMA3.patterns)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "deepseek-llm": Splitter(_DEEPSEEK_LLM, digits=True),
    "deepseek-coder": Splitter(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN), digits=True),
    "deepseek-v3": Splitter(_DEEPSEEK_V3),
}
