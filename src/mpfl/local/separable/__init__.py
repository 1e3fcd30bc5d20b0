"""The players' half of Newton's method for a large population of separable quadratic losses."""
