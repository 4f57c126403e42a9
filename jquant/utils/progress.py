"""A bar on stderr, for work that goes layer by layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jquant.utils.errors import printable

# Is told of each piece of work as it is done: its layer's name, its size, and the size of all.
Progress = Callable[[str, int, int], None]


_WHOLE = 10**9


def share_of(progress: Progress | None, share: float) -> Progress:
    """For one stage of a job, which takes about this share of its time."""
    if progress is None:
        return lambda *_: None
    return lambda name, size, total: progress(name, round(_WHOLE * share * size / total), _WHOLE)


@contextmanager
def showing_progress(title: str) -> Iterator[Progress]:
    """The bar appears at the first call, as a download before it draws bars of its own."""
    import rich.progress
    from rich.console import Console

    layer = rich.progress.TextColumn("{task.fields[layer]}", markup=False)
    columns = *rich.progress.Progress.get_default_columns(), layer
    bar = rich.progress.Progress(*columns, console=Console(stderr=True))
    task = bar.add_task(title, layer="")

    def advance(name: str, size: int, total: int) -> None:
        bar.update(task, advance=size, total=total, layer=printable(name))
        bar.start()

    try:
        yield advance
        bar.update(task, layer="")
    finally:
        if bar.live.is_started:
            bar.stop()
