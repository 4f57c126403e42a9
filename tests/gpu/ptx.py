"""Runs a kernel's PTX in NumPy, by NVIDIA's manual, with a block's 128 threads in lockstep.

Unlike Pallas's interpreter, this sees the inline assembly, the addresses and the placing of
registers. It knows only the instructions that the sm_80 kernels use.
"""

import operator
import re

import ml_dtypes
import numpy as np

LANE, WARP = np.arange(128) % 32, np.arange(128) // 32
ROW, PAIR = LANE // 4, LANE % 4 * 2
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
SHARED, GAP = 2**18, 2**12

ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **dict(shl=operator.lshift, shr=operator.rshift, min=np.minimum, max=np.maximum),
    **dict.fromkeys(["mov", "cvt", "cvta"], lambda a: a),
    **dict.fromkeys(["mad", "fma"], lambda a, b, c: a * b + c),
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "selp": lambda a, b, condition: np.where(condition, a, b),
}


def run(ptx, blocks, parameters):
    """The arrays after the launch. Touching memory outside them, or unaligned, is an error."""
    arrays = [np.ascontiguousarray(array).view(np.uint8).ravel() for array in parameters]
    starts = np.cumsum([SHARED + GAP, *(-(-len(a) // GAP) * GAP + GAP for a in arrays)])
    memory = np.full(starts[-1], -1, np.int16)
    for start, array in zip(starts, arrays, strict=False):
        memory[start : start + len(array)] = array
    name = re.search(r"\.entry (\w+)", ptx)[1]
    symbols = {f"{name}_param_{i}": start for i, start in enumerate(starts)}
    program, labels = _parse(ptx)
    for block in range(blocks):
        memory[:SHARED] = 255  # Reads as NaN.
        registers = symbols | {"%ctaid.x": block, "%tid.x": np.arange(128), "__dynamic_shmem__0": 0}
        _Block(memory, registers).run(program, labels)
    return [
        memory[start:][: array.nbytes].astype(np.uint8).view(array.dtype).reshape(array.shape)
        for start, array in zip(starts, parameters, strict=False)
    ]


def _parse(ptx):
    program, labels = [], {}
    for line in ptx[ptx.index("\n{") : ptx.index("\n}")].splitlines():
        if label := re.match(r"(\$\w+):", line):
            labels[label[1]] = len(program)
        elif found := re.match(r"\s+(?:@(\S+) )?([a-z][\w.:]*)\s*(.*);", line):
            operands = re.findall(r"\{.*?\}|[^,\s]+", found[3])
            lists = [re.findall(r"[^{},\s\[\]]+", operand) for operand in operands]
            program.append((found[1], found[2].split("."), lists))
    return program, labels


def _floats(bits, kind):
    """[..., 1] for float32 and [..., 2] for a pair, as float64."""
    return bits.astype(np.uint32)[..., None].view(FLOATS[kind.removesuffix("x2")]).astype(float)


def _bits(floats, kind):
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(floats.astype(FLOATS[kind.removesuffix("x2")]))
    return rounded.view(np.uint32)[..., 0].astype(np.int64)


def _wrap(value, kind):
    bits = 1 if kind == "pred" else int(kind[1:])
    if bits == 64:
        return value
    value = value & 2**bits - 1
    return value - (value >> bits - 1 << bits) if kind[0] == "s" else value


class _Block:
    def __init__(self, memory, registers):
        self.memory, self.registers, self.groups = memory, registers, [[]]
        self.storing = np.ones(128, bool)

    def run(self, program, labels):
        at = 0
        while program[at][1] != ["ret"]:
            guard, (name, *kinds), operands = program[at]
            at += 1
            holds = np.True_ if not guard else self.read(guard.lstrip("!")) & 1 != (guard[0] == "!")
            if name == "bar" or not holds.any():
                continue
            if name == "bra" and not holds.all():
                # Threads part only to leave, for want of a row to store.
                assert program[labels[operands[0][0]]][1] == ["ret"]
                self.storing &= ~holds
            elif name == "bra":
                at = labels[operands[0][0]]
            else:
                assert holds.all() or name == "mbarrier"
                values = getattr(self, f"_{name}", self._compute)(name, kinds, *operands)
                if values is not None:
                    self.registers.update(zip(operands[0], values, strict=True))

    def read(self, text):
        if "+" in text:
            return sum(map(self.read, text.split("+")))
        value = self.registers.get(text)
        if value is None:
            value = int(text.replace("0f", "0x", text.startswith("0f")).rstrip("U"), 0)
        return np.broadcast_to(np.asarray(value, np.int64), 128)

    def span(self, address, size):
        assert not (address % size).any(), "unaligned access"
        places = address[:, None] + np.arange(size)
        assert (self.memory[places] >= 0).all(), "access outside the arrays"
        return places

    def _compute(self, name, kinds, targets, *sources):
        kind, values = kinds[-1], [self.read(text) for source in sources for text in source]
        if name == "mov" and len(targets) + len(values) > 2:
            half = int(kind[1:]) // 2
            whole = sum(_wrap(v, f"u{half}") << half * i for i, v in enumerate(values))
            return [whole] if len(targets) == 1 else [values[0], values[0] >> half]
        if name == "cvt" and kinds[-2] in ("f16x2", "bf16x2"):
            return [_bits(np.hstack([_floats(v, kind) for v in values[::-1]]), kinds[-2])]
        if name == "cvt" and kind in FLOATS:
            return [_bits(_floats(values[0], kind)[:, :1], kinds[-2])]
        if "f" in kind:
            with np.errstate(invalid="ignore"):
                return [_bits(ARITHMETIC[name](*(_floats(v, kind) for v in values)), kind)]
        narrow = 2 if name == "mad" else len(values)  # A wide product's addend is wide already.
        values[:narrow] = [_wrap(value, kind) for value in values[:narrow]]
        if name == "setp":
            return [getattr(operator, kinds[0])(*values).astype(np.int64)]
        return [ARITHMETIC[name](*values) >> (int(kind[1:]) if "hi" in kinds else 0)]

    def _lop3(self, name, kinds, target, *sources):
        *values, table = (self.read(text) for [text] in sources)
        minterms = (
            np.bitwise_and.reduce([v if row >> 2 - i & 1 else ~v for i, v in enumerate(values)])
            for row in range(8)
            if table[0] >> row & 1
        )
        return [sum(_wrap(minterm, "u32") for minterm in minterms)]

    def _prmt(self, name, kinds, target, *sources):
        low, high, selector = (_wrap(self.read(text), "u32") for [text] in sources)
        assert not (selector & 0x8888).any()
        pool = high << 32 | low
        return [sum((pool >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))]

    def _ld(self, name, kinds, targets, source):
        if kinds[0].startswith("param"):
            return [self.read(*source)]
        size = int(kinds[-1][1:]) // 8
        data = self.memory[self.span(self.read(*source), size * len(targets))].astype(np.uint8)
        return data.view(f"{'i' if kinds[-1][0] == 's' else 'u'}{size}").astype(np.int64).T

    def _st(self, name, kinds, target, sources):
        data = np.stack([*map(self.read, sources)], 1).astype(f"u{int(kinds[-1][1:]) // 8}")
        places = self.span(self.read(*target)[self.storing], data[0].nbytes)
        self.memory[places] = data.view(np.uint8)[self.storing]

    def _cp(self, name, kinds, *operands):
        """A copy lands only when its group is waited for."""
        if "global" in kinds:
            target, source, size = (self.read(text) for [text] in operands)
            target, source = self.span(target, size[0]), self.span(source, size[0])
            self.groups[-1].append((target, source))
            self.memory[target] = 255
        elif "commit_group" in kinds:
            self.groups.append([])
        while "wait_group" in kinds and len(self.groups) - 1 > int(operands[0][0]):
            for target, source in self.groups.pop(0):
                self.memory[target] = self.memory[source]

    def _mbarrier(self, name, kinds, *operands):
        """In lockstep, every thread has arrived before any waits."""
        return [1] if "test_wait" in kinds else None

    def _ldmatrix(self, name, kinds, targets, source):
        assert "trans" not in kinds
        rows = self.memory[self.span(self.read(*source), 16)].astype(np.uint8).view(np.uint32)
        return [
            rows[32 * WARP + 8 * i + ROW, LANE % 4].astype(np.int64) for i in range(len(targets))
        ]

    def _mma(self, name, kinds, targets, left, right, sums):
        a, b = np.zeros((4, 16, 16)), np.zeros((4, 16, 8))
        for half in 0, 1:
            for i, text in enumerate(left):
                place = WARP, ROW + i % 2 * 8, PAIR + i // 2 * 8 + half
                a[place] = _floats(self.read(text), kinds[-2])[:, half]
            for i, text in enumerate(right):
                b[WARP, PAIR + i * 8 + half, ROW] = _floats(self.read(text), kinds[-2])[:, half]
        products = [(a @ b)[WARP, ROW + i // 2 * 8, PAIR + i % 2, None] for i in range(4)]
        pairs = zip(products, sums, strict=True)
        return [_bits(product + _floats(self.read(text), "f32"), "f32") for product, text in pairs]
