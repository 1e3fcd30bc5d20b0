"""Newton steps in closed form for a market, with nothing to compile."""
