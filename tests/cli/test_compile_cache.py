"""JAX's cache, in fresh processes, under a command that compiles one program."""

import os
import subprocess
import sys

PROGRAM = """
import resource, sys, click, jax, numpy
from jquant import cli

@cli.commands.command()
@click.argument("room", type=int)
def double(room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
    cli.compile_cache.enable()
    print([int(jax.jit(lambda x: 2 * x)(numpy.ones(n)).sum()) for n in (1, 2)])

cli.main()
"""


def test_an_entry_that_was_cut_short_spoils_no_later_run(tmp_path):
    def warnings(room=2**30):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        for name in "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE":
            environment.pop(name, None)
        command = [sys.executable, "-B", "-c", PROGRAM, "double", str(room)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.stdout == "[2, 4]\n", result.stderr
        return result.stderr.splitlines()

    (full,) = warnings(room=100)
    assert "cannot be kept" in full
    assert not os.listdir(tmp_path / "jquant")
    assert warnings() == []
    sizes = {entry: entry.stat().st_size for entry in (tmp_path / "jquant").iterdir()}
    for entry in sizes:
        os.truncate(entry, 100)
    (damaged,) = warnings()
    assert "is compiled again" in damaged
    assert len(sizes) >= 2
    assert all(entry.stat().st_size > size / 2 for entry, size in sizes.items())
