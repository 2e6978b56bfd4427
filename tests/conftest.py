import os
from types import SimpleNamespace

import pytest
import torch


def pytest_configure(config):
    os.environ.setdefault("TORCHSYSID_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))
    if hasattr(config, "workerinput"):  # the cores are already shared out among pytest's workers
        torch.set_num_threads(1)


@pytest.fixture
def without_a_driver(monkeypatch):
    """Lets numba-cuda compile device functions on a machine that has no GPU to ask for its capability."""
    from numba.cuda import dispatcher

    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))
