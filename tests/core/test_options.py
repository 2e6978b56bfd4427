import math

import numpy as np
import pytest
import torch

from torchsysid.core.options import count, optional_count


@pytest.mark.parametrize("value", [30, 3e1, np.int32(30), np.float32(30), np.array(30), torch.tensor(30)])
def test_a_count_may_be_written_in_many_ways(value):
    assert type(count("draws", value)) is int and optional_count("draws", value) == 30


@pytest.mark.parametrize("value", [0, -1, 2.5, math.nan, math.inf, "3", None, [3], torch.tensor([3, 4])])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ValueError, match="draws must be a whole number of at least 1"):
        count("draws", value)
