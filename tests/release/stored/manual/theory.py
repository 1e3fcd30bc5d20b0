import mpfl

game = mpfl.games.quadratic()
constants = mpfl.theory.constants(game)
method = mpfl.c_pearl_svrg("theory", local_steps=20, batch_size=10, compressor=mpfl.RandK(5))
promise = mpfl.theory.guarantee(game, method, constants)
print(constants.kappa, promise.step_size, promise.rounds_to(1e-6))

result = mpfl.solve(game, method, tol=None, max_rounds=2000, reference=mpfl.theory.equilibrium(game))
assert result.history["error"][-1] < promise.bound(2000)
mpfl.plots.convergence(result, bounds=promise)
