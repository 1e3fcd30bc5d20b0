import numpy as np
from scipy import sparse

from mpfl.oracles.sparsity import Jacobians


def test_a_large_sparse_jacobian_is_found_exactly_from_far_fewer_products_than_columns():
    random, size, used = np.random.default_rng(0), 5_001, []
    band = sparse.diags_array(list(random.normal(size=(3, size))), offsets=[0, 1, -24], shape=(size, size))
    scattered = random.uniform(size=size**2 // 100_000), random.integers(size, size=(2, size**2 // 100_000))
    matrix = (band + sparse.coo_array((scattered[0], tuple(scattered[1])), (size, size))).tocsr()

    def products(directions, members):
        used.append(len(directions))
        return (directions @ matrix.T)[None]

    rows, columns, [values] = Jacobians(1, size, size)(products)
    assert (sparse.csr_array((values, (rows, columns)), matrix.shape) != matrix).nnz == 0
    assert sum(used) < size / 10
