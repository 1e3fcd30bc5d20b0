"""A learning game's result in its own terms: each site's model, and how it scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpfl.games.personalized.sites import Samples, Task
from mpfl.summary import Chart, Sheet, Summary

INTERCEPT = "(intercept)"


@dataclass(frozen=True)
class Study:
    """The sites' samples, and what is fitted to them."""

    task: Task
    ridge: float
    features: list[str]
    training: dict[str, Samples]
    held_out: dict[str, Samples]
    """Empty unless scores were asked for."""

    def summarize(self, strategies: list[np.ndarray]) -> Summary:
        """The summary, given each site's weights."""
        weights = dict(zip(self.training, strategies, strict=True))
        models = {name: samples.in_own_units(weights[name]) for name, samples in self.training.items()}
        terms = [*self.features, INTERCEPT]
        values: dict[str, Any] = {
            "features": self.features,
            "models": {
                name: {"coefficients": dict(zip(self.features, model[:-1], strict=True)), "intercept": model[-1]}
                for name, model in models.items()
            },
        }
        headlines: dict[str, Any] = {"Rows trained on": sum(len(samples.target) for samples in self.training.values())}
        title = "Each site's coefficients, in its own units"
        sheets = [Sheet("models", title, ["term", *models], [terms, *models.values()], brief=True, mixed_units=True)]
        if self.held_out:
            values["scores"] = scores = {name: self._scores(name, model) for name, model in models.items()}
            columns = {key: [row[key] for row in scores.values()] for key in next(iter(scores.values()))}
            title = "Scores on held-out rows, beside training alone"
            sheets.append(Sheet("scores", title, ["site", *columns], [list(scores), *columns.values()], brief=True))
            headlines["Rows held out"] = sum(columns["rows"])
        chart = Chart("Coefficients by site", "dots", terms, weights, "weight, on standardised features")
        return Summary(values, headlines, sheets, [chart])

    def _scores(self, name: str, model: np.ndarray) -> dict[str, float]:
        from mpfl.games.personalized.scores import fit_alone, scores

        held_out, training = self.held_out[name], Samples(self.training[name].features, self.training[name].target)
        alone = scores(training.in_own_units(fit_alone(training, self.task, self.ridge)), held_out, self.task)
        row: dict[str, float] = {"rows": len(held_out.target)}
        for key, score in scores(model, held_out, self.task).items():
            row |= {key: score, f"{key}_alone": alone[key]}
        return row
