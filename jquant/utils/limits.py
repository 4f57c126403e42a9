"""The most that jquant takes from a file or a config. See docs/limits.md."""

# Of a JSON file, a safetensors header or a GGUF header.
HEADER_BYTES = 64 * 2**20
# Of any other file that is read whole, such as a tokenizer's.
FILE_BYTES = 256 * 2**20
# Of text to calibrate or evaluate on. A tokenizer needs over a hundred times as much memory.
TEXT_BYTES = 16 * 2**20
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
LAYERS = 4096
HEAD_DIM = 4096
HADAMARD = 8192


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, but jquant takes at most {limit:,}.")
