import pytest

from tests.runners.grpc.federation import Federation


@pytest.fixture
def federate(tmp_path):
    made = []

    def make(game):
        made.append(Federation(tmp_path / f"federation-{len(made)}", game))
        return made[-1]

    yield make
    for federation in made:
        federation.over = True
