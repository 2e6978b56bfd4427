"""Two real processes on gloo, against one process that has all the data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.optim import ranks


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_ranks_stay_on_the_point_that_one_process_finds(tmp_path):
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", ranks.__name__, str(tmp_path)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
        timeout=600,
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    expected = ranks.fit_all(0, 1)
    assert first.pop("alone") == pytest.approx(expected["SPSA plain"], rel=1e-12)
    assert first == second
    for name, values in expected.items():
        # Fitting a Gaussian process magnifies the rounding of a sum that is taken in two parts.
        assert first[name] == pytest.approx(values, rel=1e-5 if "GPO" in name else 1e-9), name
