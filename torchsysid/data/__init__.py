"""Tables of measurements, the files they come in, and the input signals made from them."""

from torchsysid.data.files import read_csv
from torchsysid.data.table import Data

__all__ = ["Data", "read_csv"]
