"""A series of returns whose volatility changes."""

from importlib.resources import files

import numpy as np

from torchsysid.data import Data


def euro_dollar() -> Data:
    """The euro in US dollars on 512 days of 2008 and 2009: ``date``, ``rate``, ``log_return_pct``.

    The rates are the reference rates of the European Central Bank. The returns are computed from them here.
    """
    import pandas as pd

    with files(__package__).joinpath("euro_dollar.csv").open(encoding="utf-8") as file:
        table = pd.read_csv(file, parse_dates=["date"])
    table["log_return_pct"] = 100 * np.log(table["rate"]).diff()
    return Data(table.iloc[1:], time="date")
