"""The small public data sets of the examples. ``CREDITS.md`` beside this file has their sources."""

from importlib.resources import files

import numpy as np
import pandas as pd

from torchsysid.data import Data, read_csv

__all__ = ["euro_dollar", "lynx_hare"]


def lynx_hare() -> Data:
    """Pelts collected by the Hudson's Bay Company, in thousands: ``year`` (1900 to 1920), ``hare``, ``lynx``.

    The values are those of the PINTS package (BSD licence, University of Oxford).
    """
    with files(__name__).joinpath("lynx_hare.csv").open(encoding="utf-8") as file:
        return read_csv(file, time="year")


def euro_dollar() -> Data:
    """The euro in US dollars on 512 days of 2008 and 2009: ``date``, ``rate``, ``log_return_pct``.

    The rates are the reference rates of the European Central Bank. The returns are computed from them here.
    """
    with files(__name__).joinpath("euro_dollar.csv").open(encoding="utf-8") as file:
        table = pd.read_csv(file, parse_dates=["date"])
    table["log_return_pct"] = 100 * np.log(table["rate"]).diff()
    return Data(table.iloc[1:], time="date")
