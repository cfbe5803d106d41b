import numpy as np
import pytest

from fedtrain import Config, UserError
from fedtrain.data import partitions, splits
from tests.training import prepare


@pytest.mark.parametrize("seed", range(30))
def test_row_splits_are_disjoint_stratified_and_seeded(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(30, 500))
    classes = rng.choice(4, count, p=[0.6, 0.3, 0.09, 0.01])
    clients = rng.geometric(0.5, count)
    split = splits.split_rows(count, 0.1, 0.2, seed, classes, clients)
    assert sorted([*split.train, *split.validation, *split.test]) == list(range(count))
    assert (len(split.validation), len(split.test)) == (round(0.1 * count), round(0.2 * count))
    assert set(classes[split.train]) == set(classes)
    assert set(clients[split.train]) == set(clients)
    held = np.bincount(classes[split.test], minlength=4)
    assert np.abs(held - 0.2 * np.bincount(classes, minlength=4)).max() <= 3
    again, other = (
        splits.split_rows(count, 0.1, 0.2, s, classes, clients) for s in (seed, seed + 1)
    )
    assert again.test.tolist() == split.test.tolist() != other.test.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_client_splits_share_no_client(seed):
    clients = np.random.default_rng(seed).integers(0, 20, 400)
    split = splits.split_clients(clients, 0.1, 0.2, seed)
    owners = [set(clients[rows]) for rows in (split.train, split.validation, split.test)]
    assert [len(names) for names in owners] == [14, 2, 4]
    assert len(set.union(*owners)) == 20


def test_too_little_to_split():
    with pytest.raises(UserError, match="too few"):
        splits.split_rows(2, 0.1, 0.2, 0)
    with pytest.raises(UserError, match="leaves none"):
        splits.split_clients(np.array([0, 1]), 0.1, 0.2, 0)


def deal(labels, **options):
    return partitions.deal(
        labels, Config.from_options(**options).resolved().select(partitions.PartitionSettings)
    ).codes


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("partition", ["iid", "dirichlet", "shards"])
def test_no_client_is_empty(partition, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(2, 300))
    labels = rng.integers(0, 5, count) if seed % 2 else rng.normal(size=(count, 1))
    clients = int(rng.integers(1, count // (2 if partition == "shards" else 1) + 1))
    alpha = 10.0 ** rng.integers(-6, 3) if partition == "dirichlet" else None
    owners = deal(
        labels, partition=partition, num_clients=clients, dirichlet_alpha=alpha, seed=seed
    )
    assert (len(owners), set(owners)) == (count, set(range(clients)))


def test_label_skew():
    labels = np.arange(10_000) % 10

    def top_shares(**options):
        owners = deal(labels, num_clients=20, **options)
        return np.array(
            [np.bincount(labels[owners == k]).max() / (owners == k).sum() for k in range(20)]
        )

    assert top_shares(partition="iid").max() < 0.16
    assert top_shares(partition="dirichlet", dirichlet_alpha=1000).max() < 0.13
    assert top_shares(partition="dirichlet", dirichlet_alpha=0.05).mean() > 0.6
    assert set(top_shares(partition="shards")) <= {0.5, 1.0}


@pytest.mark.parametrize(
    "options, count",
    [({"client_column": "site"}, 3), ({"client_column": "site", "partition": "iid"}, 10),
     ({"partition": "files"}, 2)],
)  # fmt: skip
def test_clients_cover_the_training_rows(frame, options, count):
    frame[:100].to_csv("a.csv", index=False)
    frame[100:].to_csv("b.csv", index=False)
    data, _ = prepare(Config.from_options(data="*.csv", label="y", **options))
    assert len(data.clients) == count
    assert sorted(data.clients.rows) == data.train.tolist()
    if count == 3:
        for k, name in enumerate(data.clients.names):
            assert set(frame.site[data.clients[k]]) == {name}
    if count == 2:
        assert data.clients[0].max() < 100 <= data.clients[1].min()
