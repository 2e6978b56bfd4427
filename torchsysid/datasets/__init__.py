"""The small public data sets of the examples. ``CREDITS.md`` beside this file has their sources."""

from importlib.resources import files

from torchsysid.data import Data, read_csv
from torchsysid.datasets.exchange import euro_dollar

__all__ = ["euro_dollar", "lynx_hare"]


def lynx_hare() -> Data:
    """Pelts collected by the Hudson's Bay Company, in thousands: ``year`` (1900 to 1920), ``hare``, ``lynx``.

    The values are those of the PINTS package (BSD licence, University of Oxford).
    """
    with files(__name__).joinpath("lynx_hare.csv").open(encoding="utf-8") as file:
        return read_csv(file, time="year")
