"""Rehearses what is run on a card, so that a typo is not the first thing that one finds."""

import functools
import os
import time

import pytest

from benchmarks import gpu_jobs
from benchmarks.gpu_jobs import Failure, Job
from tests.gpu import cases


@pytest.fixture
def gpu_check():
    from benchmarks import gpu_check

    return gpu_check


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:.*CPU kernels")
@pytest.mark.on_jax("oldest")
def test_every_part_runs_in_the_interpreter(gpu_check, tmp_path, monkeypatch):
    import jquant
    from benchmarks.gpu_models import random_models, write_tiny

    monkeypatch.setitem(random_models.TINY, "num_hidden_layers", 1)  # test_models.py has two.
    jquant.load_model(write_tiny(tmp_path / "float"), "nf4").save(tmp_path / "packed")
    options = f"--interpret --workers=1 --model={tmp_path}/packed --output={tmp_path}/report.md"
    assert not gpu_check.main(options.split())
    report = (tmp_path / "report.md").read_text()
    assert "not run" not in report
    assert "| model | packed, bfloat16 | logits off by" in report
    assert all(f"| {part} |" in report for part in gpu_check.PARTS)


@pytest.mark.kernels
def test_a_wrong_kernel_fails_it(gpu_check, tmp_path, monkeypatch):
    def here(jobs, *_):
        for job in jobs:
            with pytest.raises(ValueError, match="of what rounding allows") as error:
                job.run()
            yield job, Failure(str(error.value))

    monkeypatch.setattr(gpu_jobs, "results", here)
    monkeypatch.setattr(cases, "WHOLE", {})
    monkeypatch.setattr(cases, "_any_rows", lambda x, *_: x[:, :1] * 0)
    assert gpu_check.main(["--interpret", "--only=correctness", f"--output={tmp_path}/report.md"])


@pytest.mark.kernels
def test_it_says_that_there_is_no_gpu(gpu_check, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check.support, "can_run", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "JAX finds no GPU" in capsys.readouterr().err


def test_jobs_go_on_after_an_error_and_a_crash():
    runs = functools.partial(int, "x"), functools.partial(os._exit, 1), functools.partial(abs, -3)
    found = [result for _, result in gpu_jobs.results([Job("", "", run) for run in runs], 1, 600)]
    assert "ValueError: invalid literal" in found[0].message
    assert isinstance(found[1], Failure)
    assert found[2] == 3


def test_a_job_that_never_ends_is_stopped_at_the_deadline():
    assert not list(gpu_jobs.results([Job("", "", functools.partial(time.sleep, 1e6))], 1, 0.5))


def test_a_job_that_hangs_on_the_card_gives_it_up():
    hang = "import time; from benchmarks import gpu_jobs as j; j.PATIENCE = 0.1\n"
    run = functools.partial(exec, hang + "with j.card(alone=True): time.sleep(1e6)")
    [(_, result)] = gpu_jobs.results([Job("", "", run)], 1, 600)
    assert isinstance(result, Failure)
