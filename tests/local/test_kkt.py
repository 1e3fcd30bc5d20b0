import numpy as np
import pytest
from scipy import sparse

from mpfl.local.newton.kkt import Factors, Kkt, factorise


def chained_rows(units, hours, random):
    """Both sides of each unit's ramps, and a sum over the units in each hour."""
    ramps = sparse.kron(sparse.eye_array(units), np.diff(np.eye(hours), axis=0))
    sums = sparse.kron(random.uniform(1, 2, (1, units)), sparse.eye_array(hours))
    return sparse.vstack([ramps, -ramps, sums], format="csr")


@pytest.mark.parametrize("spread", [0, 6])
def test_chains_with_a_border_solve_as_the_dense_matrix_does(spread):
    random = np.random.default_rng(0)
    dense = sparse.csr_array(random.normal(size=(30, 60)))
    jacobian = sparse.block_diag([chained_rows(7, 10, random), chained_rows(9, 6, random), dense], format="csr")
    jacobian.eliminate_zeros()
    count, size = jacobian.shape
    diagonal = 10 ** random.uniform(-spread, spread, size + count) * np.repeat([1, -1], [size, count])
    kkt = Kkt(sparse.csr_array((size, size)), jacobian)
    assert (len(kkt.chains.bands), len(kkt.chains.border), len(kkt.large)) == (2, 16, 1)

    factors, side = Factors(kkt, diagonal, np.ones(size)), random.normal(size=size + count)
    inverse = np.linalg.inv(sparse.block_array([[None, jacobian.T], [jacobian, None]]).toarray() + np.diag(diagonal))
    outputs, forces = (sparse.csr_array(random.normal(size=shape)) for shape in ((3, size), (size, 4)))
    response = factors.response(outputs, forces).toarray()
    for found, exact in ((factors.solve(side), inverse @ side), (response, outputs @ inverse[:size, :size] @ forces)):
        np.testing.assert_allclose(found, exact, atol=1e-7 * np.abs(exact).max())


def test_a_matrix_of_dense_blocks_is_solved_block_by_block():
    random = np.random.default_rng(0)
    order, side = random.permutation(90), random.normal(size=90)
    matrix = sparse.block_diag(list(map(sparse.coo_array, random.normal(size=(9, 10, 10)))), format="csr")[order][
        :, order
    ].tocsc()
    np.testing.assert_allclose(matrix @ factorise(matrix)(side), side, atol=1e-10)
