"""Where the reference data are. They have no clear licence, so they are not in the repository."""

import os
from pathlib import Path
from unittest import SkipTest

FOLDER = Path(os.environ.get("TORCHSYSID_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")


def data_path(name):
    """The path of a reference file. Where it is absent, the test or benchmark is skipped."""
    if not (FOLDER / name).exists():
        raise SkipTest(f"the reference file {name} is not in {FOLDER}: set TORCHSYSID_DATA to its folder")
    return FOLDER / name
