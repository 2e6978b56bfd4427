from types import SimpleNamespace

import pytest


@pytest.fixture
def without_a_driver(monkeypatch):
    """Lets numba-cuda compile device functions on a machine that has no GPU to ask for its capability."""
    from numba.cuda import dispatcher

    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))
