"""Finds registers that sm_90 machine code touches while a `wgmma` may still be using them.

A `wgmma` owns its sums and its left operand from its start until a wait retires its group. The
interpreter finishes each one at once, so only the machine code can show a missing wait.
"""

import re

_LINE = re.compile(r"^(\.L\w+):|/\*\w{4,}\*/ +(@\S+ +)?([A-Z][\w.]*)(.*);", re.MULTILINE)
_DEEPEST = 8  # Older groups are merged, which keeps the walk finite and errs toward a report.


def violations(listing):
    """The instructions at fault, on any path through `nvdisasm`'s listing."""
    program, labels = [], {}
    for label, guard, opcode, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(program)
        else:
            program.append((guard, opcode, operands))
    found, seen, paths = {}, set(), [(0, (frozenset(),))]
    while paths:
        at, groups = path = paths.pop()
        if path in seen:
            continue
        seen.add(path)
        guard, opcode, operands = program[at]
        # Wide operands are aligned, so one that overlaps what a wgmma owns also starts in it.
        if not opcode.startswith("HGMMA") and set(_registers(operands)) & frozenset().union(
            *groups
        ):
            found[at] = opcode + operands
        groups = _after(groups, opcode, operands)
        if opcode.startswith("BRA"):
            paths.append((labels[re.search(r"\.L\w+", operands)[0]], groups))
        conditional = guard or re.search(r"U?P\d,", operands) or opcode == "BRA.DIV"
        if conditional or not opcode.startswith(("BRA", "EXIT", "RET")):
            paths.append((at + 1, groups))
    return [found[at] for at in sorted(found)]


def _after(groups, opcode, operands):
    """The registers of each group in flight, oldest first. The last group is still open."""
    *closed, current = groups
    if opcode.startswith("HGMMA") and (shape := re.search(r"64x(\d+)x16", opcode)):
        sums, *others = _registers(operands) or [None]
        if sums is not None:
            current |= {*range(sums, sums + int(shape[1]) // 2)}
            current |= {first + i for first in others for i in range(4)}
        if "gsb0" in operands:
            closed, current = [*closed, current], frozenset()
    elif opcode.startswith("WARPGROUP.DEPBAR"):
        closed = closed[max(len(closed) - int(operands.split(",")[1], 16), 0) :]
    if len(closed) > _DEEPEST:
        closed = [closed[0] | closed[1], *closed[2:]]
    return *closed, current


def _registers(operands):
    return [int(number) for number in re.findall(r"\bR(\d+)", operands)]
