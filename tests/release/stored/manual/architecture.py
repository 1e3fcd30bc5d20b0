import mpfl


class Sarah(mpfl.Estimator):
    needs_table = True

    def start(self, objective, anchor):
        return anchor, objective.gradient(anchor)

    def estimate(self, objective, y, batch, memory):
        previous, estimate = memory
        estimate = estimate + objective.batch_difference(y, previous, batch)
        return estimate, (y, estimate)

    def oracle_calls(self, samples, steps, batch_size):
        return samples + 2 * steps * batch_size


method = mpfl.Method(mpfl.GradientSteps(Sarah(), step_size=1e-3, local_steps=20, batch_size=5), name="sarah")
assert mpfl.solve(mpfl.games.spectrum(), method).converged
