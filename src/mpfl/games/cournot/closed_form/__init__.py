"""Newton steps in closed form for a market without shared constraints, with nothing to compile."""
