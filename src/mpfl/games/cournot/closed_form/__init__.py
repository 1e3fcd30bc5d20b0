"""Newton steps in closed form for a market whose hours are tied by ramps or stores, with nothing to compile."""
