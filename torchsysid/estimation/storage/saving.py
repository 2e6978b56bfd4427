"""Save a result, and load it again."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchsysid.core.box import Box, assign
from torchsysid.core.parameter import check_inside
from torchsysid.estimation.problem import check_arguments
from torchsysid.estimation.result import Result
from torchsysid.estimation.storage import archive, tables
from torchsysid.estimation.uncertainty.covariance import Covariance
from torchsysid.estimation.uncertainty.fitted import Fitted, private_copy, tensors_of
from torchsysid.estimation.uncertainty.information import Information

_PLAIN = ("names", "loss", "converged", "message", "evaluations", "final_losses", "agreed", "details")


def save(result: Result, path: archive.PathLike) -> None:
    fitted, information = result.fitted, result.information
    content = {name: getattr(result, name) for name in (*_PLAIN, "history")} | {
        "model": result.model_name,
        "params": list(result.params.items()),
        "fixed": [item for item in tensors_of(fitted.models[0]).items() if item[0] not in result.params],
        "labels": list(tables.slots(fitted.models[0]).items()),
        "data": tables.packed(fitted),
        "fitted": {name: getattr(fitted, name) for name in ("options", "theta", "signature", "noise")},
        "box": vars(fitted.box),
        "information": vars(information) | {"covariance": vars(information.covariance)},
    }
    archive.write(path, "result", content)


def load(path: archive.PathLike, model: Any) -> Result:
    """The result that ``Result.save`` wrote. Its estimate, fixed parameters and buffers go into ``model``.

    The file holds the data but no code, so ``model`` must be of the class that was fitted.
    """
    saved = archive.read(path, "result")
    data = tables.unpacked(saved["data"])
    check_arguments(model, data, "auto")
    params, own = dict(saved["params"]), tensors_of(model)
    values = params | dict(saved["fixed"])
    complaint = f"{path} is a fit of {saved['model']}, and does not suit this {type(model).__name__}"
    _check_fits(values, own, complaint)
    moved, copies = _moved(dict(saved["labels"]), tables.slots(model), complaint), private_copy(model)
    if moved and not copies:
        raise ValueError(f"{complaint}: declare {list(moved)} with the labels in the order of the fit")
    _write(model, values | {name: values[name][rows] for name, rows in moved.items()})
    for copied in copies:  # the result keeps the order in which it was fitted
        _write(copied, values)
        for name, parameter in copied.named_parameters():
            parameter.requires_grad_(name in params)
            if name in moved:
                pairs = sorted(zip(moved[name], parameter.per_experiment, strict=True))
                parameter.per_experiment = [label for _, label in pairs]
    device = own[next(iter(params))].device
    box = Box(**{name: part.to(device) for name, part in saved["box"].items()})
    fitted = Fitted(copies if moved else [*copies, model], data, box=box, **saved["fitted"])
    fitted.theta = fitted.theta.to(device)
    result = Result(
        fitted,
        params={name: value.to(device) for name, value in params.items()},
        history=[(evaluations, loss) for evaluations, loss in saved["history"]],
        **{name: saved[name] for name in _PLAIN},
    )
    information = saved["information"]
    parts = {"covariance": Covariance(**information["covariance"]), "remarks": tuple(information["remarks"])}
    vars(result)["information"] = Information(**information | parts)
    return result


def _write(model: Any, values: dict[str, Tensor]) -> None:
    for name, tensor in tensors_of(model).items():
        assign([tensor], values[name].reshape(-1))


def _moved(saved: dict[str, list[Any]], own: dict[str, list[Any]], complaint: str) -> dict[str, list[int]]:
    """For each parameter whose labels are in another order, the saved row of each of the model's."""
    moved = {}
    for name in saved | own:
        theirs, ours = saved.get(name, []), own.get(name, [])
        rows = tables.positions(ours, theirs)
        if rows is None:
            raise ValueError(
                f"{complaint}: {name!r} is for the experiments {theirs[:20]} in the file, and for {ours[:20]} "
                "in the model. Declare it with the same per_experiment labels"
            )
        if rows != sorted(rows):
            moved[name] = rows
    return moved


def _check_fits(values: dict[str, Tensor], own: dict[str, Tensor], complaint: str) -> None:
    saved, given = ({name: list(value.shape) for name, value in part.items()} for part in (values, own))
    for name in saved | given:
        if saved.get(name) != given.get(name):
            shapes = (f"has shape {part[name]}" if name in part else "is missing" for part in (saved, given))
            raise ValueError("{}: {!r} {} in the file, and {} in the model".format(complaint, name, *shapes))
    for name, value in values.items():
        if bounds := getattr(own[name], "bounds", None):
            check_inside(value, bounds[0], bounds[1], f"{complaint}: the saved {name!r}")
