"""A chat template renders as in transformers, within bounds."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from jquant.models.generation.chat_template import render
from jquant.utils import limits

MESSAGES = [dict(role="user", content=" a\té <b> "), dict(role="assistant", content="c\nd", n=[1])]
BIG = "{% set s = 'a' * 900000 %}"
NESTED = "{% for i in range(99999) %}{% for j in range(99999) %}"
DOUBLING = (
    "{% set n = namespace(s=START) %}{% for i in range(99) %}{% set n.s = NEXT %}{% endfor %}"
)
VALUE, TOTAL, TIME = "a value of over", "characters in all", "takes over"
ENDLESS = {
    NESTED + "{% endfor %}{% endfor %}": TIME,
    NESTED[:-2] + "if none %}{% endfor %}{% endfor %}": TIME,
    "{% macro f(n) %}{{ n and f(n - 1) and f(n - 1) and 1 }}{% endmacro %}{{ f(50) }}": TIME,
    BIG + "{{ range(99999) | map('string') | select('in', s) | list }}": TIME,
    BIG + "{{ (['a'] * 99999) | map(attribute='0.' * 99999 ~ '0') | list }}": TIME,
    "{% for i in range(10**9) %}{% endfor %}": "Range too big",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recursion",
    "{{ a }}" * 30_000: "tokens of Jinja",
    "a" * 1_000_001: "1,000,001 characters",
    "{{ lipsum(10**9) }}": "undefined",
    "{{ 9 ** 99999 }}": "a number of over",
    DOUBLING.replace("START", "3").replace("NEXT", "n.s * n.s"): "a number of over",
    **{
        DOUBLING.replace("START", "'a'").replace("NEXT", step): VALUE
        for step in ["n.s + n.s", "n.s ~ n.s", "[n.s, n.s]", "{1: n.s, 2: n.s}", "(n.s, n.s)"]
    },
    BIG + "{% macro f(t) %}{{ f(t ~ 'b') }}{% endmacro %}{{ f(s) }}": TOTAL,
    BIG + "{% set t %}{% for i in range(99999) %}{{ s }}{% endfor %}{% endset %}": TOTAL,
    BIG + "{{ " + "s ~ " * 999 + "s }}": TOTAL,
    BIG + "{% for i in range(99999) %}{{ s }}{% endfor %}": VALUE,
    BIG + "{{ range(99999) | map(attribute='x', default=s) | join }}": TOTAL,
    BIG + "{% macro f() %}{{ varargs | string }}{% endmacro %}{{ f(" + "s," * 999 + ") }}": VALUE,
    **{
        BIG + "{{ " + expression + " }}": VALUE
        for expression in [
            *["'a' * 10**10", "10**10 * [0]", "9 ** (9 ** 9)", "[s] * 9999"],
            *["'a' | center(10**10)", "'a' | center(width=10**10)", "'a'.ljust(10**10)"],
            *["'a'.rjust(10**10)", "'a'['zfill'](10**10)", "('a' | attr('center'))(10**10)"],
            *["['a'] | map('center', 10**10) | list", "('\t' * 99999).expandtabs(99999)"],
            *["('a\n' * 99999) | indent(99999)", "'a' | indent(10**10)", "s.replace('a', s)"],
            *["s.replace('', s)", "s | replace(new=s, old='a')", "s.join(s)", "s | join(d=s)"],
            *["range(9999) | map('string') | join(s)", "s.translate({97: s})"],
            *["'%9999999999s' % 'a'", "'%*s' % (10**10, 'a')", "'%.9999999999f' | format(1.0)"],
            *["('%(a)s' * 99999) % {'a': s}", "'{:9999999999}'.format(1)"],
            *["'{:{}{}}'.format(1, 99999, 99999)", "'{a:9999999999}'.format_map({'a': 1})"],
            *["[1] | tojson(indent=10**10)", "([1] * 9999) | tojson(separators=(s, s))"],
            *["[1] | batch(10**10, 0) | list", "[1] | slice(10**10) | list", "1 | round(-(10**9))"],
            *["(1).to_bytes(10**10, 'big')", "s | wordwrap(1)", "s.strip('b' * 900000 ~ 'a')"],
            *["([[1]] * 50000) | sum(start=[])", "strftime_now('%999999Y' * 9999)"],
            *["range(99999) | groupby('x', s)", "[s] | sort(attribute='x,' * 9999)"],
        ]
    },
}
CAPPED = """
import json, resource, sys
from jquant.models.generation.chat_template import render
from jquant.utils import limits
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for template, words in json.load(sys.stdin).items():
    limits.TEMPLATE_SECONDS = 0.1 if words == "takes over" else 60
    try:
        print(len(render(template, '{"messages": [{"role": "user", "content": "a"}]}', {})))
    except Exception as error:
        print(repr(error), flush=True)
"""


def test_what_has_no_end_is_refused_under_a_cap(as_a_user):
    command, given = [sys.executable, "-c", CAPPED], json.dumps(ENDLESS)
    lines = subprocess.run(command, input=given, capture_output=True, text=True).stdout.splitlines()
    for (template, words), line in zip(ENDLESS.items(), lines, strict=True):
        assert words in line, template[:200]


def ours(template, messages):
    return render(template, json.dumps({"messages": messages}), {"eos_token": "!"})


def theirs(template, messages):
    options = dict(chat_template=template, add_generation_prompt=True, eos_token="!")
    return render_jinja_template([messages], **options)[0][0]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages if m.content %}{{ loop.index }}/{{ loop.length }}{{ loop.last }}"
        "{{ m.content | trim | indent(2, true) }}{% if m.n %}{% break %}{% endif %}{% endfor %}",
        "{% for a, b in messages[1].items() %}{{ a ~ b }}{% else %}-{% endfor %}"
        "{{ messages[::-1] }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% macro f(a, b=2) %}{{ a * b }}{{ varargs }}{{ kwargs }}{{ caller() }}{% endmacro %}"
        "{% call f('x', 3, 4, c=5) %}{{ eos_token }}{% endcall %}",
        "{% set t | upper %}a{{ 2 ** 70 // 3 % 7 - 1 / 2 }}{% endset %}{{ t.center(20, '*') }}",
        "{{ messages | map(attribute='role') | select('ne', 'x') | join(', ') }}"
        "{{ 'is' | replace('s', 'z') }}",
        "{{ '%5s %d 20240101' % ('a', 2) }}{{ '{:>{}}{a}'.format('b', 4, a=1) }}"
        "{{ '%s' | format(1) }}",
        "{{ messages | tojson(indent=2, sort_keys=true) }}{{ '-'.join(messages | map('string')) }}",
        "{{ messages[0].content | e ~ '<' }}{{ 'a' + '<' | safe }}{{ x }}{{ x | length }}",
        "{{ range(7) | batch(3, 0) | list }}{{ 2.55 | round(1) }}{{ [1, 2] | sum }}{{ 1 < 2 < 3 }}",
        "{% for m in messages | sort(attribute='role') %}{{ m.content.strip(' ').split() }}"
        "{{ m.content.replace('a', 'b') | wordwrap(3) }}{{ loop.cycle(1, 2) }}{% endfor %}",
    ],
)
def test_as_in_transformers(template):
    assert ours(template, MESSAGES) == theirs(template, MESSAGES)


def test_a_long_conversation_may_be_copied_for_each_message():
    template = (
        "{% set n = namespace(s='') %}{% for m in messages %}"
        "{% set n.s = n.s + '<' + m.role + '>' + m.content + '\n' %}{% endfor %}{{ n.s }}"
    )
    messages = [dict(role="user", content="a" * 30_000)] * 100
    assert ours(template, messages) == theirs(template, messages)


def test_each_thread_has_its_own_budget(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.3)
    with ThreadPoolExecutor(2) as pool:
        endless = pool.submit(ours, NESTED + "{% endfor %}{% endfor %}", [])
        while not endless.done():
            assert pool.submit(ours, "{{ 'a' * 3 }}", []).result() == "aaa"
    with pytest.raises(ValueError, match=TIME):
        endless.result()
