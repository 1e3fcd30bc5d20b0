import io

import numpy as np
import pytest

from mpfl.storage.archive import read_archive, write_archive


def test_an_archive_holds_only_what_it_was_given_and_nothing_pickled():
    write_archive(file := io.BytesIO(), {"x": np.arange(3.0)})
    assert np.load(io.BytesIO(file.getvalue())).files == ["version", "x"]
    with pytest.raises(ValueError, match="allow_pickle"):
        write_archive(io.BytesIO(), {"x": np.array([{}])})


def test_the_stray_member_that_an_old_numpy_wrote_is_ignored():
    write_archive(file := io.BytesIO(), {"x": np.arange(3.0), "allow_pickle": np.array(False)})
    assert list(read_archive(file)) == ["x"]
