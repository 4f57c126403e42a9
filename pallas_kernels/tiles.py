"""How a product is cut into blocks of threads: by a table for the card, or else by a rule."""

import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import ClassVar, NamedTuple

TABLES = Path(__file__).with_name("tables")

# For each width of strip, about how many of its warps a multiprocessor has registers for.
_RESIDENT_WARPS = {16: 32, 32: 20, 64: 16}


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

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block may have."""
        kib = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
        return 1024 * kib.get(self.capability, 99)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    CHOICES: ClassVar[dict[str, tuple[int, ...]]]

    def __post_init__(self) -> None:
        for name, sizes in self.CHOICES.items():
            if (size := getattr(self, name)) not in sizes:
                kind = type(self).__name__
                raise ValueError(f"{kind} cannot have {name}={size!r}. Choose one of {sizes}.")


@dataclasses.dataclass(frozen=True)
class Strips(_Sizes):
    """The work of one block of `matvec`.

    Attributes:
        rows: Of the activations.
        outputs: Of the weight.
        warps: How many share the inputs.
        stages: How many of a warp's steps, of 128 inputs, are on their way to shared memory. With
            none, each step loads its own straight into registers.
    """

    CHOICES: ClassVar = {
        "rows": (8, 16),
        "outputs": (16, 32, 64),
        "warps": (4, 8, 16),
        "stages": (0, 1, 2, 3, 4),
    }

    rows: int
    outputs: int
    warps: int
    stages: int = 0

    def leaner(self) -> "Strips":
        """Sizes that need less shared memory."""
        if self.stages > 2 or (self.stages and self.warps == 4):
            return dataclasses.replace(self, stages=self.stages - 1)
        return dataclasses.replace(self, warps=self.warps // 2)


@dataclasses.dataclass(frozen=True)
class Tiles(_Sizes):
    """The work of one block of `matmul`.

    Attributes:
        rows: Of the activations.
        outputs: Of the weight, for each warpgroup.
        warpgroups: How many share the activations.
        splits: At most how many blocks share the inputs. Their sums are added afterwards.
        stages: How many tiles of activations, of 128 inputs, shared memory holds.
        ahead: How many steps of the weight are on their way to shared memory. With none, the next
            step's is loaded into registers.
    """

    CHOICES: ClassVar = {
        "rows": (16, 32, 64, 128, 256),
        "outputs": (64, 128),
        "warpgroups": (1, 2),
        "splits": (1, 2, 4, 8, 16),
        "stages": (2, 3, 4),
        "ahead": (0, 1, 2, 3, 4),
    }

    rows: int
    outputs: int
    warpgroups: int = 1
    splits: int = 1
    stages: int = 3
    ahead: int = 0

    def leaner(self) -> "Tiles":
        """Sizes that need less shared memory."""
        if self.ahead > 2:
            return dataclasses.replace(self, ahead=self.ahead - 1)
        if self.stages > 2:
            return dataclasses.replace(self, stages=self.stages - 1)
        return dataclasses.replace(self, rows=self.rows // 2)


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
        rows = 1 if self.rows == 1 else _power_of_two(self.rows)
        return f"{self.bits} bits, {self.stack} x {rows} x {self.inputs} x {self.outputs}"


def choose(problem: Problem, card: Card) -> Strips | Tiles | None:
    """The sizes to use, or None to decode the weight once and call the dense product."""
    return _table(table_path(card)).get(problem.key, by_rule(problem, card))


def by_rule(problem: Problem, card: Card) -> Strips | Tiles:
    return _strips(problem, card) if problem.rows <= 16 else _tiles(problem, card)


def blocks(problem: Problem, sizes: Strips | Tiles) -> int:
    """How many a launch has."""
    if isinstance(sizes, Strips):
        return problem.stack * -(-problem.outputs // sizes.outputs)
    columns = -(-problem.outputs // (sizes.outputs * sizes.warpgroups))
    return problem.stack * sizes.splits * columns * -(-problem.rows // sizes.rows)


def _strips(problem: Problem, card: Card) -> Strips:
    """The widest strips that fill the card, since each reads all of x; then warps to fill it."""
    rows, widest = _power_of_two(problem.rows), 64 if problem.rows > 8 and problem.bits <= 4 else 32
    # With more than 8 rows, reading x twice as often costs more than a few idle cores do.
    share = problem.stack * problem.outputs / card.cores / (0.95 if rows > 8 else 1)
    sizes = Strips(rows, _largest(Strips, "outputs", min(share, widest)), 4)
    resident = _RESIDENT_WARPS[sizes.outputs] * card.cores / blocks(problem, sizes)
    warps = _largest(Strips, "warps", min(resident, problem.inputs / 128))
    return dataclasses.replace(sizes, warps=warps)


def _tiles(problem: Problem, card: Card) -> Tiles:
    """The tallest tiles that fill the card, since each decodes its weights; else split inputs."""
    sizes = Tiles(min(_power_of_two(problem.rows), 128), 64, 2 if card.has_copy_engine else 1)
    tall = dataclasses.replace(sizes, rows=256)
    has_room = card.has_wgmma and problem.bits <= 4  # In registers, for twice the sums.
    if has_room and problem.rows % 256 == 0 and blocks(problem, tall) >= 0.8 * card.cores:
        return tall
    wanted = 2 * card.cores / (sizes.warpgroups * blocks(problem, sizes))
    return dataclasses.replace(
        sizes, splits=_largest(Tiles, "splits", min(wanted, problem.inputs / 512))
    )


def _largest(kind: type[_Sizes], name: str, bound: float) -> int:
    """The largest choice within the bound, or else the smallest."""
    return max(
        (size for size in kind.CHOICES[name] if size <= bound), default=kind.CHOICES[name][0]
    )


def table_path(card: Card) -> Path:
    return TABLES / f"{re.sub('[^a-z0-9]+', '-', card.name.lower())}.json"


def record(problem: Problem, card: Card, sizes: Strips | Tiles | None) -> None:
    """Puts an entry in the card's table."""
    path = table_path(card)
    table = _table(path) | {problem.key: sizes}
    path.parent.mkdir(exist_ok=True)
    entries = {key: value and dataclasses.asdict(value) for key, value in sorted(table.items())}
    lines = (f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    _table.cache_clear()


@functools.cache
def _table(path: Path) -> dict[str, Strips | Tiles | None]:
    try:
        entries = json.loads(path.read_text()) if path.exists() else {}
        return {key: None if sizes is None else _parsed(sizes) for key, sizes in entries.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it, or tune again.") from None


def _parsed(sizes: dict[str, int]) -> Strips | Tiles:
    return Strips(**sizes) if "warps" in sizes else Tiles(**sizes)


def _power_of_two(rows: int) -> int:
    return max(8, 1 << (rows - 1).bit_length())
