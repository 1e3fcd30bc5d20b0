import copy

import numpy as np
import pytest
import torch
from torch import nn

import mpfl
from mpfl.storage.results import to_json
from tests.training import games
from tests.training.games import client, samples

TEST = tuple(map(torch.as_tensor, samples(99, 400)))


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), *middle, nn.ReLU(), nn.Linear(32, 4))


def loss(model, others, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1]) + 0.1 * mpfl.distance(model, others)


def accuracy(model, batch):
    return (model(batch[0]).argmax(1) == batch[1]).float().mean()


def flat(models):
    return torch.cat([tensor.flatten().float() for model in models for tensor in model.state_dict().values()])


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y, most_reads=np.inf):
        self.x, self.y, self.reads_left = x, y, most_reads

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError("the disk is gone")
        return self.x[row], self.y[row]


def test_jax_and_pytorch_learn_from_each_other():
    model = network()
    before = flat([model])
    scored = {"validation": samples(5, 50), "metrics": {"accuracy": accuracy}}
    datasets = Rows(*client(2)), torch.utils.data.TensorDataset(*map(torch.as_tensor, client(3)))
    players = [games.learner(0), games.learner(1), *(mpfl.Learner(loss, model, data, **scored) for data in datasets)]
    result = mpfl.solve(mpfl.Game(players, mpfl.Mean()), max_rounds=30)
    assert all(isinstance(each, nn.Sequential) and accuracy(each, TEST) > 0.8 for each in result.x[2:])
    assert all(games.accuracy(each, samples(99, 400)) > 0.8 for each in result.x[:2])
    assert torch.equal(flat([model]), before)


@pytest.mark.parametrize("bound", [False, True])
def test_the_steps_are_those_of_a_plain_loop(bound):
    def make(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)

    def fit(model, others, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    model, data = network().double(), tuple(map(torch.as_tensor, samples(0, 32)))
    model[0].bias.requires_grad_(False)
    player = mpfl.Learner(fit, model, data, optimizer=make(model.parameters()) if bound else make)
    [found] = mpfl.solve(mpfl.Game([player]), mpfl.train(local_steps=3), max_rounds=4).x
    expected = copy.deepcopy(model)
    optimizer = make(expected.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        fit(expected, None, (data[0].double(), data[1])).backward()
        optimizer.step()
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-12)


def test_batch_normalisation_dropout_and_a_private_head_through_a_checkpoint(tmp_path):
    def shifted(seed):
        x, y = samples(seed, 100)
        return x + 5, y

    model = network(nn.BatchNorm1d(32), nn.Dropout(0.2))
    options = {"validation": shifted(9), "metrics": accuracy, "share": lambda model: model[:2]}
    game = mpfl.Game([mpfl.Learner(loss, model, shifted(seed), **options) for seed in range(2)], mpfl.Mean())
    assert game.roster.sizes[0] == 13 * 32 + 2 * 32
    method, generator = mpfl.train(learning_rate=1e-3), torch.get_rng_state()
    whole = mpfl.solve(game, method, max_rounds=12)
    mpfl.solve(game, method, max_rounds=5, checkpoint=tmp_path / "run")
    resumed = mpfl.solve(game, method, max_rounds=12, checkpoint=tmp_path / "run")
    assert whole.history["accuracy"][-1] > 0.85
    assert whole.x[0][1].num_batches_tracked == 120
    assert torch.equal(flat(resumed.x), flat(whole.x))
    assert torch.equal(torch.get_rng_state(), generator)
    mpfl.save_result(whole, tmp_path / "out")
    assert torch.equal(flat(mpfl.load_result(tmp_path / "out", like=game).x), flat(whole.x))
    assert to_json(whole.x[0])["0.bias"] == whole.x[0][0].bias.tolist()  # as `mpfl solve --json` prints it


def test_an_exception_in_a_dataset_keeps_the_result_so_far():
    def game(most_reads):
        datasets = client(0), Rows(*client(1), most_reads)
        return mpfl.Game([mpfl.Learner(loss, network(), data) for data in datasets], mpfl.Mean())

    result = mpfl.solve(game(700), throw=False)
    assert (result.status, result.rounds) == ("failed", 2)
    assert "player 'player-1': its code raised OSError: the disk is gone" in result.message
    assert torch.equal(flat(result.x[1:]), flat(mpfl.solve(game(np.inf), max_rounds=2).x[1:]))


@pytest.mark.parametrize(("width", "expected"), [(32, 1), (50_000, 3)])
def test_only_large_steps_are_shared_among_threads(width, expected):
    def counting(model, others, batch):
        seen.add(torch.get_num_threads())
        return loss(model, others, batch)

    seen, before = set(), torch.get_num_threads()
    model = nn.Sequential(nn.Linear(12, width), nn.Linear(width, 4))
    game = mpfl.Game([mpfl.Learner(counting, model, client(number)) for number in range(2)], mpfl.Mean())
    torch.set_num_threads(3)
    try:
        mpfl.solve(game, mpfl.train(local_steps=1), max_rounds=1)
        assert (seen, torch.get_num_threads()) == ({expected}, 3)
    finally:
        torch.set_num_threads(before)


def test_what_pytorch_users_get_wrong():
    model = network()
    with pytest.raises(mpfl.InputError, match=r"plays as mpfl\.Learner"):
        mpfl.Game([mpfl.Player(loss, model)])
    with pytest.raises(mpfl.InputError, match="not a DataLoader"):
        mpfl.solve(mpfl.Game([mpfl.Learner(loss, model, torch.utils.data.DataLoader(Rows(*client(0))))]))
    with pytest.raises(mpfl.InputError, match="an optimiser of its own parameters"):
        mpfl.solve(
            mpfl.Game([mpfl.Learner(loss, model, client(0))]), mpfl.train(torch.optim.SGD(network().parameters()))
        )
    with pytest.raises(mpfl.InputError, match=r"observe=mpfl\.Mean"):
        mpfl.solve(mpfl.Game([mpfl.Learner(loss, model, client(0))] * 2))
