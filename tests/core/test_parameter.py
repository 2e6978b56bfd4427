import copy
import io
import math
import pickle

import pytest
import torch
from torch.distributions import Normal

import torchsysid as sysid
from torchsysid.core.box import Box


class Holder(sysid.ODE):
    def __init__(self):
        super().__init__()
        self.k = sysid.Parameter(
            [1, 2], bounds=(0.5, 5), scale="log", prior=Normal(1, 2), per_experiment=["a", "b", "c"]
        )


@pytest.mark.parametrize(
    ("options", "middle"),
    [
        ({"bounds": (0, 0.1)}, 0.05),
        ({"bounds": (0.07, 7)}, 0.7),
        ({"bounds": (1, 99)}, 50),
        ({"bounds": (1, 4), "scale": "log"}, 2),
        ({"bounds": (1, 1001), "scale": "linear"}, 501),
        ({"bounds": (0, None)}, 1),
        ({}, 0),
    ],
)
def test_default_value_is_the_middle_on_the_search_scale(options, middle):
    parameter = sysid.Parameter(**options)
    assert parameter.dtype == torch.float64
    assert parameter.item() == pytest.approx(middle)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (2, 1)}, "reversed"),
        ({"bounds": (0, math.nan)}, "NaN"),
        ({"bounds": 3}, "pair"),
        ({"value": 7, "bounds": (0, 1)}, r"7, outside its bounds \(0, 1\)"),
        ({"value": [1, 2, 3], "bounds": (0, [4, 5])}, "broadcast"),
        ({"bounds": (0, 1), "scale": "log"}, "positive lower bound"),
        ({"bounds": (0, 1), "scale": "sqrt"}, "'linear' or 'log'"),
        ({"value": 1, "per_experiment": [1, 1]}, "once"),
        ({"value": "one"}, "number"),
    ],
)
def test_bad_declarations_name_their_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sysid.Parameter(**arguments)


def loaded(model, assign):
    file, fresh = io.BytesIO(), Holder()
    torch.save(model.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    return fresh


@pytest.mark.parametrize(
    "travel",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to(torch.float32).to(torch.float64),
        lambda model: loaded(model, False),
        lambda model: loaded(model, True),
    ],
)
def test_declarations_survive(travel):
    model = Holder()
    model.k.data[2] = 4
    k = travel(model).k
    assert isinstance(k, sysid.Parameter)
    assert k.tolist() == [[1, 2], [1, 2], [4, 4]]
    assert (k.scale, k.per_experiment, k.prior.scale, k.requires_grad) == ("log", ["a", "b", "c"], 2, True)
    assert [end.unique().item() for end in k.bounds] == [0.5, 5]


def test_unit_box_spans_the_bounds_and_never_leaves_them():
    box = Box.of([sysid.Parameter(bounds=([-1, 1e-3], [3, 10])), torch.nn.Parameter(torch.tensor([5.0]))])
    unit = torch.tensor([[0, 0, 0], [0.25, 0.25, 0.5], [2, 2, 2]], dtype=torch.float64)
    expected = torch.tensor([[-1, 1e-3, 0], [0, 1e-2, 5], [3, 10, 20]], dtype=torch.float64)
    torch.testing.assert_close(box.from_unit(unit), expected)
    torch.testing.assert_close(box.to_unit(expected[:2]), unit[:2])
