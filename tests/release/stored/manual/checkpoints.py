import numpy as np

import mpfl

game = mpfl.games.quadratic()
stopped = mpfl.solve(game, max_rounds=20, checkpoint="run", throw=False)
resumed = mpfl.solve(game, checkpoint="run")

assert not stopped.converged
assert np.array_equal(resumed.x, mpfl.solve(game).x)
