"""How a product is cut into blocks of threads: by a table for the card, or else by a rule."""

import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

TABLES = Path(__file__).with_name("tables")

# Past this, decoding the weight for every tile of rows costs more than writing it out once.
MOST_FUSED_ROWS = 256
_BLOCKS_PER_CORE = 4  # Enough loads in flight to cover the latency of memory.
_FEWEST_STEPS = 4  # With fewer, partial sums would rival the codes in bytes.


class Card(NamedTuple):
    """A GPU.

    Attributes:
        name: Its `device_kind`.
        capability: Its compute capability.
        cores: How many multiprocessors it has.
        interpreted: Whether to simulate it on the CPU instead, and look for races.
    """

    name: str
    capability: tuple[int, int]
    cores: int
    interpreted: bool = False

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    @property
    def has_copy_engine(self) -> bool:
        """Whether to copy by TMA, which is the only way that the interpreter knows."""
        return self.capability >= (9, 0) or self.interpreted


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The work of one block of threads.

    Attributes:
        rows: Of the activations.
        outputs: Of the weight.
        inputs: Per step of the block's loop.
        splits: At most how many blocks share the inputs. Their sums are added afterwards.
    """

    rows: int
    outputs: int
    inputs: int
    splits: int = 1

    def __post_init__(self) -> None:
        for name, sizes in SIZES.items():
            if (size := getattr(self, name)) not in sizes:
                raise ValueError(f"Tiles cannot have {name}={size!r}. Choose one of {sizes}.")


SIZES = {
    "rows": (8, 16, 32, 64, 128),
    "outputs": (64, 128),
    "inputs": (128, 256),
    "splits": (1, 2, 4, 8, 16),
}


class Problem(NamedTuple):
    """The sizes of a product, and the width of its codes."""

    bits: int
    stack: int
    rows: int
    inputs: int
    outputs: int

    @property
    def key(self) -> str:
        """Its entry in a table, which serves every row count up to the next power of two."""
        rows = _power_of_two(self.rows)
        return f"{self.bits} bits, {self.stack} x {rows} x {self.inputs} x {self.outputs}"


def choose(problem: Problem, card: Card) -> Tiles | None:
    """The tiles to use, or None to decode the weight once and call the dense product."""
    default = by_rule(problem, card) if problem.rows <= MOST_FUSED_ROWS else None
    return _table(table_path(card)).get(problem.key, default)


def by_rule(problem: Problem, card: Card) -> Tiles:
    """Few rows want many light blocks. Many rows want wide ones, which read x fewer times."""
    rows = min(_power_of_two(problem.rows), 64)  # With more, some formats run out of registers.
    outputs = 128 if rows == 64 and problem.bits <= 6 else 64
    inputs = 256 if outputs == 64 and problem.bits <= 5 else 128
    if inputs == 128 and not card.has_copy_engine:
        rows = max(rows, 16)  # Mosaic's cp.async moves no less than 4 KiB.
    blocks = problem.stack * -(-problem.rows // rows) * -(-problem.outputs // outputs)
    wanted = card.cores * (_BLOCKS_PER_CORE if rows < 64 else 1) / blocks
    allowed = problem.inputs / max(_FEWEST_STEPS * inputs, 32 * rows)
    splits = max(n for n in SIZES["splits"] if n == 1 or (n < 2 * wanted and n <= allowed))
    return Tiles(rows, outputs, inputs, splits)


def table_path(card: Card) -> Path:
    return TABLES / f"{re.sub('[^a-z0-9]+', '-', card.name.lower())}.json"


def record(problem: Problem, card: Card, tiles: Tiles | None) -> None:
    """Puts an entry in the card's table."""
    path = table_path(card)
    table = _table(path) | {problem.key: tiles}
    path.parent.mkdir(exist_ok=True)
    entries = {key: value and dataclasses.asdict(value) for key, value in sorted(table.items())}
    path.write_text(json.dumps(entries, indent=1) + "\n")
    _table.cache_clear()


@functools.cache
def _table(path: Path) -> dict[str, Tiles | None]:
    try:
        entries = json.loads(path.read_text()) if path.exists() else {}
        return {key: None if sizes is None else Tiles(**sizes) for key, sizes in entries.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it, or tune again.") from None


def _power_of_two(rows: int) -> int:
    return max(8, 1 << (rows - 1).bit_length())
