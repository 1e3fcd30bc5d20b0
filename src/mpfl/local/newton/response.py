"""How the players' outputs would move with what they observe and pay: the Schur complement of their systems."""

import numpy as np
from scipy import sparse

from mpfl.local.coupling import Coupling, Sensitivity
from mpfl.local.newton.linearisation import Linearisation
from mpfl.local.newton.protocol import Layout
from mpfl.local.owners import Owners
from mpfl.oracles.sparsity import assemble


class Responses:
    """Puts the hosted players' matrices into the server's `Layout`."""

    def __init__(self, coupling: Coupling, owners: Owners, indices: np.ndarray) -> None:
        self._coupling, self._owners = coupling, owners
        self.layout = layout = Layout(coupling.roster, indices)
        self._rows = Owners.of(layout.rows)
        self._first_rows = np.broadcast_to(self._rows.starts, owners.players)
        self._outputs: tuple[Sensitivity, sparse.csr_array] | None = None
        self._forces: tuple[object, object, sparse.csr_array] | None = None

    def outputs(self, x: np.ndarray) -> sparse.csr_array:
        """From a move of the strategies to one of the layout's rows."""
        sensitivity = self._coupling.sensitivity(x)
        if self._outputs is None or self._outputs[0] is not sensitivity:
            seen, usage, owners = sensitivity.seen.tocoo(), sensitivity.usage.tocoo(), self._coupling.seen_owners
            blocks = [
                (seen.data, seen.row + (self._first_rows - owners.starts)[owners.index[seen.row]], seen.col),
                (usage.data, usage.row + (self._first_rows + owners.counts)[self._owners.index[usage.col]], usage.col),
            ]
            self._outputs = sensitivity, assemble(blocks, (len(self._rows.index), len(x)))
        return self._outputs[1]

    def matrix(self, linearisation: Linearisation, pattern: np.ndarray | None) -> tuple[np.ndarray, bool]:
        """The flattened matrices, or their entries at `pattern`, and whether that leaves any out."""
        x, layout = linearisation.x, self.layout
        response = linearisation.factors.response(self.outputs(x), self._forces_of(linearisation))
        response = response.sorted_indices().tocoo()
        player = self._rows.index[response.row]
        first = np.cumsum(layout.entries) - layout.entries - self._rows.starts * layout.columns
        places = first[player] + response.row * layout.columns[player] + response.col
        if pattern is None:
            return np.bincount(places, -response.data, layout.entries.sum()), False
        found = np.searchsorted(pattern, places).clip(max=len(pattern) - 1)
        is_listed = pattern[found] == places
        return np.bincount(found, -response.data * is_listed, len(pattern)), bool(response.data[~is_listed].any())

    def tiles(self, linearisation: Linearisation) -> np.ndarray:
        """1 for each tile of the flattened matrix in which a block of variables joins a row to a column."""
        layout, labels = self.layout, linearisation.factors.kkt.labels()
        outputs, forces = self.outputs(linearisation.x).tocoo(), self._forces_of(linearisation).tocoo()
        rows, columns = (
            sparse.csr_array(
                (np.ones(len(own), bool), (places // layout.tile, labels[own])), (layout.tiles, labels.max() + 1)
            )
            for places, own in (outputs.coords, forces.coords[::-1])
        )
        return (rows @ columns.T).toarray().ravel().astype(layout.count_type)

    def _forces_of(self, linearisation: Linearisation) -> sparse.csr_array:
        """From the layout's columns, which the players share, to the forces on their coordinates."""
        cross, usage = linearisation.cross, self._coupling.sensitivity(linearisation.x).usage
        if self._forces is None or self._forces[0] is not cross or self._forces[1] is not usage:
            assert cross is not None
            observed, priced, others = cross.tocoo(), usage.tocoo(), self._coupling.others_owners
            blocks = [
                (observed.data, observed.row, observed.col - others.starts[others.index[observed.col]]),
                (priced.data, priced.col, priced.row + others.counts[self._owners.index[priced.col]]),
            ]
            free = ~linearisation.problem.is_fixed
            blocks = [(values * free[rows], rows, columns) for values, rows, columns in blocks]
            self._forces = cross, usage, assemble(blocks, (len(free), int(self.layout.columns.max())))
        return self._forces[2]
