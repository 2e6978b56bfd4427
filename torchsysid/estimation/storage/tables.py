"""The part of the data that a model reads, as values that can be saved or compared."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from torchsysid.data.table import Data
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.models.base import names_of


def packed(fitted: Fitted) -> dict[str, Any]:
    data, model = fitted.data, fitted.models[0]
    sd_columns = [given for given in data.sd.values() if isinstance(given, str)]
    names = [*fitted.outputs, *names_of(model, "inputs"), *getattr(model, "impulses", ()), *sd_columns]
    index = data.index_frame()
    labelled = len(index.columns) > (data.time_name is not None)
    whole = data.time_name is not None and index.dtypes.iloc[-1].kind == "i"
    times = index.iloc[:, -1].to_numpy() if whole else data.times
    return {
        "columns": [(name, data.column(name)) for name in dict.fromkeys(names)],
        "sd": list(data.sd.items()),
        "time_name": data.time_name,
        "times": times if data.origin is None else _dates(pd.DatetimeIndex(index.iloc[:, -1])),
        "origin": None if data.origin is None else _dates(pd.DatetimeIndex([data.origin])),
        "experiment_name": index.columns[0] if labelled else None,
        "labels": [_label(label) for label in data.experiments],
        "experiments": data.experiment_numbers,
    }


def unpacked(saved: dict[str, Any]) -> Data:
    table, time, experiment = dict(saved["columns"]), saved["time_name"], saved["experiment_name"]
    if time is not None:
        table[time] = saved["times"] if saved["origin"] is None else pd.Series(_from_dates(saved["times"]))
    if experiment is not None:
        table[experiment] = pd.Series([_from_label(label) for label in saved["labels"]])[saved["experiments"]]
    data = Data(table, time=time, experiment=experiment, sd=dict(saved["sd"]))
    return data if saved["origin"] is None else data.counted_from(_from_dates(saved["origin"])[0])


def _dates(dates: pd.DatetimeIndex) -> dict[str, Any]:
    return {"ticks": np.array(dates.asi8), "unit": dates.unit, "zone": dates.tz and str(dates.tz)}


def _from_dates(saved: dict[str, Any]) -> pd.DatetimeIndex:
    dates = pd.DatetimeIndex(saved["ticks"].view(f"datetime64[{saved['unit']}]"))
    if saved["zone"] is None:
        return dates
    try:
        return dates.tz_localize("UTC").tz_convert(saved["zone"])
    except (KeyError, ValueError):  # a zone that has no name, or none on this machine
        return dates.tz_localize("UTC")


def slots(model: nn.Module) -> dict[str, list[Any]]:
    """The labels of each ``per_experiment`` parameter, as they are saved."""
    declared = {name: getattr(value, "per_experiment", None) for name, value in model.named_parameters()}
    return {name: list(map(_label, labels)) for name, labels in declared.items() if labels}


def positions(wanted: list[Any], among: list[Any]) -> list[int] | None:
    """Where each saved label is among the others, or None unless both lists hold the same labels."""
    where = {_from_label(label): k for k, label in enumerate(among)}
    labels = list(map(_from_label, wanted))
    return [where[label] for label in labels] if where.keys() == set(labels) else None


def _label(label: Any) -> Any:
    if isinstance(label, np.number):
        return label.item()
    if isinstance(label, tuple):
        return [_label(part) for part in label]
    if isinstance(label, datetime.date):
        return {"date": label.isoformat()}
    return label if isinstance(label, str | int | float) else str(label)


def _from_label(saved: Any) -> Any:
    if isinstance(saved, list):
        return tuple(map(_from_label, saved))
    if isinstance(saved, dict):
        text = saved["date"]
        return pd.Timestamp(text) if "T" in text else datetime.date.fromisoformat(text)
    return saved
