import numpy as np
import pytest

from torchsysid.estimation.uncertainty.covariance import count_columns, roots


@pytest.mark.parametrize("seed", range(30))
def test_the_blockwise_inverse_is_the_dense_one_for_any_mix_of_own_shared_and_held_entries(seed):
    rng, jobs, size = np.random.default_rng(seed), 3, 5
    own = rng.random(size) < rng.random()
    held = np.where(own, rng.random((jobs, size)) < 0.2, rng.random(size) < 0.2)
    slopes = rng.normal(size=(jobs, 9, size))
    slopes[:, :1, 1:] = slopes[:, 1:, 0] = 0  # an entry that stands alone has the eigenvalue 1
    units = 10 ** rng.uniform(-8, 8, size)
    root, flat = roots((slopes * units).mT @ (slopes * units), own, held)

    index = np.where(own, 1 + np.arange(jobs)[:, None], 0) * size + np.arange(size)
    dense = np.zeros((jobs, 9, (jobs + 1) * size))
    for job in range(jobs):
        dense[job][:, index[job]] = slopes[job] * ~held[job]
    dense = dense.reshape(jobs * 9, -1)
    absent = np.diag(~dense.any(axis=0))
    truth = np.linalg.inv(dense.T @ dense + absent) - absent
    for job in range(jobs):
        block = root[job] * units[:, None]
        np.testing.assert_allclose(block @ block.T, truth[np.ix_(index[job], index[job])], atol=1e-10)
    assert not flat.any() and count_columns(root, own) == np.linalg.matrix_rank(dense)
