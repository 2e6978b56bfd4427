"""Running a user's script inside the test process, which saves importing torch for each."""

import contextlib

import matplotlib
import matplotlib.pyplot as plt
import torch


@contextlib.contextmanager
def script_in(folder):
    """Work in ``folder`` with no windows, and undo what a script may set for the whole process."""
    matplotlib.use("Agg")
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    try:
        with contextlib.chdir(folder), torch.random.fork_rng():
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        plt.close("all")
