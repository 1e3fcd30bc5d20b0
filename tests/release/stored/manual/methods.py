import mpfl

game = mpfl.games.spectrum()
plain = mpfl.pearl_sgd(step_size=1e-3, local_steps=20)
assert mpfl.solve(game, mpfl.accelerated(plain)).rounds < mpfl.solve(game, plain).rounds / 10

relayed_responses = mpfl.Method(mpfl.ProximalResponse(), mpfl.Quantize(8))
print(mpfl.solve(game, relayed_responses, tol=None, max_rounds=100).history["residual"][-1])
