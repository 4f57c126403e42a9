"""Jinja's sandbox, with bounds on time and memory.

Jinja keeps a template from Python's objects, but lets it loop and allocate without end. A signal
reaches only the main thread, and a limit on memory binds the whole process. So here the template
itself reports each step to a `Budget`, and a step that could outgrow it at once is sized first.
"""

import contextvars
import functools
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from jquant.utils import limits

# What an item of a list, or a number, counts for, in characters.
_ITEM = 16
# Arithmetic on longer integers is not linear.
_INTEGER_BITS = 2**14


class Budget:
    """What one rendering may spend. A longer conversation gets more."""

    def __init__(self, messages: Collection[Any], length: int) -> None:
        self._seconds = limits.TEMPLATE_SECONDS + len(messages) / 100
        self._deadline = time.thread_time() + self._seconds
        self._largest = limits.TEMPLATE_VALUE + 8 * length
        # Real templates copy all the text so far, a few times for each message.
        self._total = 16 * self._largest + 8 * len(messages) * length
        self._spent = 0
        self._known: dict[int, int] = {}
        self._known = {id(message): self.size(message) for message in messages}

    def check(self, size: int = 0) -> None:
        """Raises if the time is up, or if a value of this size would be too large."""
        if size > self._largest:
            raise ValueError(f"it builds a value of over {self._largest:,} characters")
        if time.thread_time() > self._deadline:
            raise ValueError(f"it takes over {self._seconds:.0f} s")

    def spend(self, value: Any) -> Any:
        """Counts a value that the template has built, and returns it."""
        if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
            raise ValueError(f"it builds a number of over {_INTEGER_BITS:,} bits")
        self.check(size := self.size(value))
        self._spent += size
        if self._spent > self._total:
            raise ValueError(f"it builds over {self._total:,} characters in all")
        return value

    def size(self, value: Any) -> int:
        """About the length of a value as text. The count stops once it is too large."""
        size, waiting = 0, [value]
        while waiting and size <= self._largest:
            if isinstance(item := waiting.pop(), str | bytes):
                size += len(item)
            elif isinstance(item, int):
                size += item.bit_length() // 3
            elif known := self._known.get(id(item)):
                size += known
            elif isinstance(item, MethodType):
                waiting.append(item.__self__)
            elif isinstance(item, Collection):
                size += _ITEM * len(item)
                if not isinstance(item, range):
                    waiting += [*item, *item.values()] if isinstance(item, Mapping) else item
        return size


_budget: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")


def joined(pieces: Iterable[str]) -> str:
    """`"".join`, which stops as soon as the result would be too long."""
    budget, kept, size = _budget.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        budget.check(size := size + len(piece))
    return "".join(kept)


class BoundedSandbox(ImmutableSandboxedEnvironment):
    """Its templates come from `metered`, and run through `render`."""

    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    concat = staticmethod(joined)

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {name: _metered(name, f) for name, f in {**self.filters, **filters}.items()}
        self.filters["spend"] = jinja2.pass_context(lambda _, value: _budget.get().spend(value))
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def metered(self, source: str) -> jinja2.Template:
        limits.check(len(source), limits.TEMPLATE_LENGTH, "characters")
        tokens = itertools.islice(self.lex(source), limits.TEMPLATE_TOKENS + 1)
        limits.check(len(list(tokens)), limits.TEMPLATE_TOKENS, "tokens of Jinja, or more")
        tree = _Meter().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        run = functools.partial(super().call, context, function)
        owner = getattr(function, "__self__", "")
        return _step(getattr(function, "__name__", ""), run, args, options, (owner,))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _step(operator, self.binop_table[operator], (left, right), {})

    def call_test(self, *args: Any, **options: Any) -> Any:
        _budget.get().check()
        return super().call_test(*args, **options)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().check()
        return super().getitem(obj, argument)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        fill = functools.partial(_Formatter(self).vformat, value.__self__)
        if value.__name__ == "format_map":
            return lambda fields: fill((), fields)
        return lambda *args, **fields: fill(args, fields)


def render(template: jinja2.Template, names: Mapping[str, Any], budget: Budget) -> str:
    token = _budget.set(budget)
    try:
        return template.render(names)
    finally:
        _budget.reset(token)


class _Meter(NodeTransformer):
    """Reports the steps for which the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **options)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_spending(nodes.Const(None))))
            node.test = node.test and _spending(node.test)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = list(map(_spending, node.nodes))
        match node:
            case (
                nodes.List()
                | nodes.Dict()
                | nodes.Tuple(ctx="load")
                | nodes.Concat()
                | nodes.Compare()
                | nodes.Test()
                | nodes.Getitem(arg=nodes.Slice())
                | nodes.Name(name="varargs" | "kwargs", ctx="load")
            ):
                return _spending(node)
        return node


def _spending(node: Any) -> nodes.Expr:
    return nodes.Filter(node, "spend", [], [], None, None, lineno=node.lineno or 1)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without its contents, which can grow after it has been sized."""
        return "<Namespace>"


class _Formatter(SandboxedFormatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        _budget.get().check(_widths(format_spec))
        return _budget.get().spend(super().format_field(value, format_spec))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context  # Which also keeps Jinja from running it while it compiles.
    def run(context: Context, /, *args: Any, **options: Any) -> Any:
        result = _step(name, functools.partial(context.call, function), args, options)
        return map(_budget.get().spend, result) if isinstance(result, Iterator) else result

    return run


def _step(
    name: str, run: Callable[..., Any], args: tuple, options: dict[str, Any], owner: tuple = ()
) -> Any:
    budget = _budget.get()
    if name in _GROWTH:
        args = tuple(budget.spend(list(a)) if isinstance(a, Iterator) else a for a in args)
        # Jinja passes its own variables to calls, under names like `_loop_vars`.
        keys = sorted((key for key in options if not key.endswith("_vars")), reverse=True)
        given = [options[key] for key in keys]  # So `old` comes before `new`.
        # The method `join` takes its items second, where the filter takes them first.
        operands = (*args, *owner) if name == "join" else (*owner, *args)
        budget.check(_GROWTH[name](*operands, *given))
    return budget.spend(run(*args, **options))


def _size(*values: Any) -> int:
    return sum(map(_budget.get().size, values))


def _widest(*values: Any) -> int:
    """An argument gives a width either as a number or as text to repeat."""
    return max((abs(v) if isinstance(v, int) else _size(v) for v in values), default=0)


def _widths(spec: str) -> int:
    return sum(int(digits.lstrip("0")[:18] or 0) for digits in re.findall(r"\d+", spec))


def _percent(form: Any, *values: Any) -> int:
    if not isinstance(form, str | bytes):
        return 0
    specs = "".join(re.findall(r"[%)][-+ #_^.*\d]*", form := str(form)))
    items = [item for v in values for item in (v if isinstance(v, tuple) else [v])]
    starred = specs.count("*") * _widest(*items)
    return _widths(specs) + starred + form.count("%(") * _size(*values)


def _product(left: Any, right: Any) -> int:
    count, items = (left, right) if isinstance(left, int) else (right, left)
    return count * _size(items) if isinstance(count, int) and isinstance(items, Collection) else 0


def _power(base: Any, exponent: Any) -> int:
    whole = isinstance(base, int) and isinstance(exponent, int)
    return (abs(base).bit_length() - 1) * exponent if whole else 0


def _replaced(text: Any, old: Any = "", new: Any = "", *_: Any) -> int:
    if not isinstance(text, bytes):
        text, old = str(text), str(old)
    return text.count(old) * _size(new)


def _between(items: Any, *rest: Any) -> int:
    """A separator or a default for each item."""
    return len(items) * _size(*rest) if isinstance(items, Collection) else 0


def _quadratic(*values: Any) -> int:
    """Of steps whose time may grow with the square of their input. These are rare, and short."""
    return _size(*values) ** 2 // 1024


# By the name of an operator, a filter or a method, the most that it can make of its operands. The
# rest are linear, with a small factor, so it is enough to count their results.
_GROWTH: dict[str, Callable[..., int]] = {
    "*": _product,
    "**": _power,
    **dict.fromkeys(["%", "format"], _percent),
    "strftime_now": lambda _, form: _percent(form),
    "replace": _replaced,
    "join": _between,
    "groupby": _between,
    **dict.fromkeys(
        ["center", "ljust", "rjust", "zfill", "to_bytes", "tojson"],
        lambda _, *rest: _widest(*rest),
    ),
    **dict.fromkeys(["batch", "slice"], lambda _, *rest: _ITEM * _widest(*rest)),
    "round": lambda _, *rest: _widest(*rest) ** 2,
    "indent": lambda text, *rest: (len(str(text).splitlines()) + 1) * _widest(*rest),
    "expandtabs": lambda text, *rest: (
        len(text.split(b"\t" if isinstance(text, bytes) else "\t")) * _widest(*rest)
    ),
    "translate": lambda text, *rest: _size(text) * _size(*rest),
    "sort": lambda items, *rest: _size(items) * str(rest).count(","),
    **dict.fromkeys(
        ["strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"],
        lambda text, *rest: _size(text) * _size(*rest) // 1024,
    ),
    **dict.fromkeys(["sum", "fromkeys", "encode", "decode", "pprint", "striptags"], _quadratic),
    **dict.fromkeys(
        ["wordwrap", "urlize"], lambda text, *rest: _quadratic(text) + _size(text) * _size(*rest)
    ),
}
