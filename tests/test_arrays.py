import types

import equinox as eqx
import jax

from mpfl.arrays import Part


def test_a_part_is_a_module_without_the_wrapping_of_methods():
    def make(base):
        class Scale(base):
            factor: float

            def apply(self, x):
                return self.factor * x

        return Scale(2.0)

    assert jax.jit(lambda part: part.apply(3.0))(make(Part)) == 6
    assert isinstance(make(Part).apply, types.MethodType)
    assert not isinstance(make(eqx.Module).apply, types.MethodType), "Equinox no longer wraps: drop the override"
