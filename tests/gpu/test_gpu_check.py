import pytest

from tests.gpu import cases

pytestmark = pytest.mark.kernels


@pytest.fixture
def gpu_check():
    from benchmarks import gpu_check

    return gpu_check


def test_it_runs_in_the_interpreter(gpu_check, tmp_path):
    assert not gpu_check.main(["--interpret", f"--output={tmp_path}/report.md"])
    report = (tmp_path / "report.md").read_text()
    assert report.count("| ok |") == 2
    assert "| tiny | 1 |" in report
    assert "tokens a second" in report


def test_a_wrong_kernel_fails_it(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setattr(cases.kernel, "product", lambda x, q, *_, **__: x[:, :1] * 0)
    monkeypatch.setattr(gpu_check, "time_layers", lambda *_: [])
    monkeypatch.setattr(gpu_check, "decode_model", lambda *_: "")
    assert gpu_check.main(["--interpret", f"--output={tmp_path}/report.md"])


def test_it_says_that_there_is_no_gpu(gpu_check, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check.support, "can_run", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "JAX finds no GPU" in capsys.readouterr().err
