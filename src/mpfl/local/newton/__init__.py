"""The players' half of the Newton solver: each linearises its own optimality conditions."""
