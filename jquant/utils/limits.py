"""The most that jquant takes from a file or a config. See docs/limits.md."""

# Of a JSON file, a safetensors header or a GGUF header.
HEADER_BYTES = 64 * 2**20
# Of any other file that is read whole, such as a tokenizer's.
FILE_BYTES = 256 * 2**20
# Of a file of text to calibrate or evaluate on.
TEXT_BYTES = 16 * 2**20
# Of a prompt, which is tokenized whole, in over a hundred times as much memory. A model with a long
# context takes more: so many bytes for each of its tokens.
PROMPT_BYTES = 8 * 2**20
PROMPT_BYTES_PER_TOKEN = 32
# Of a chat template: its characters, its tokens as Jinja reads them, its CPU time, and the
# characters of a value that it builds.
TEMPLATE_LENGTH = 1_000_000
TEMPLATE_TOKENS = 100_000
TEMPLATE_SECONDS = 2
TEMPLATE_VALUE = 2_000_000
TENSORS = 500_000
AXES = 32
JSON_DEPTH = 200
# Each level of a saved tree takes up to three of JSON.
TREE_DEPTH = 64
RULES = 10_000
PATTERN_LENGTH = 10_000
# A regular expression's length times its counts, such as {3}, which its compiler unrolls.
PATTERN_UNROLLED = 200_000
MATCH_SECONDS = 1
EXPERTS = 4096
LAYERS = 4096
HEAD_DIM = 4096
HADAMARD = 8192


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, but jquant takes at most {limit:,}.")
