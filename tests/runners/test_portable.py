import pickle
import subprocess
import sys

import cloudpickle
import equinox as eqx
import numpy as np

from mpfl.runners.portable import Portable

RECEIVER = """
import pickle, sys, jax
for name, blob in pickle.load(sys.stdin.buffer).items():
    try:
        network = pickle.loads(blob).open() if name == "portable" else pickle.loads(blob)
        network = jax.tree.map(lambda leaf: leaf + 1, network)
        print(name, network.weights.tolist(), network.gain)
    except Exception:
        print(name, "failed")
"""


def test_a_scripts_module_survives_only_with_our_pickler():
    """When cloudpickle alone gets this right, the rebuilding of classes can go."""

    def network():
        class Network(eqx.Module):
            weights: np.ndarray
            gain: float = eqx.field(static=True)

        return Network(np.zeros(1), 2.0)

    blobs = {"portable": pickle.dumps(Portable(network(), "it", cloudpickle)), "alone": cloudpickle.dumps(network())}
    run = subprocess.run([sys.executable, "-c", RECEIVER], input=pickle.dumps(blobs), capture_output=True, check=True)
    portable, alone = run.stdout.decode().splitlines()
    assert portable == "portable [1.0] 2.0"
    assert alone != "alone [1.0] 2.0"


def test_large_arrays_are_not_copied_to_be_sent_and_repetitions_are_sent_once():
    large, repeated = np.arange(2.0**18).reshape(-1, 4).T, np.broadcast_to(np.arange(3.0), (10**6, 3))
    kind, contents = Portable((large, repeated), "it", cloudpickle).__reduce__()
    parcel = kind(*contents)
    assert len(parcel.pickled) < 1000
    [apart] = parcel.large
    assert np.shares_memory(apart, large)

    apart.flags.writeable = False  # as in Ray's object store
    own, common = parcel.open()
    np.testing.assert_array_equal(own, large)
    np.testing.assert_array_equal(common, repeated)
    assert (own.flags.writeable, common.strides) == (True, (0, 8))
