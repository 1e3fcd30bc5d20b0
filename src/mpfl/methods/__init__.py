"""The parts that methods are made of, and the named methods built from them."""
