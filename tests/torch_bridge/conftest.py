import pytest
import torch


@pytest.fixture(autouse=True)
def _float_experts_on_old_torch(monkeypatch):
    """Before 2.9 torch has `grouped_mm` only on GPUs, which early transformers 5 overlooks."""
    if torch.__version__ < "2.9":
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
