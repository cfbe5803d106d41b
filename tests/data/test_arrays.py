import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest

from fedtrain import Config, UserError
from fedtrain.data import builtin
from fedtrain.data.tables.encoding import expand
from tests.helpers import NO_SPLIT
from tests.training import prepare


def load(data, **options):
    return prepare(Config.from_options(data=data, **{**NO_SPLIT, **options}))[0]


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    Path(path).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def test_idx_folder(tmp_path):
    images = np.arange(12 * 6).reshape(12, 2, 3)
    for name, rows in (("train", slice(8)), ("t10k", slice(8, 12))):
        write_idx(f"{name}-images-idx3-ubyte.gz", images[rows])
        write_idx(f"{name}-labels-idx1-ubyte.gz", np.arange(12)[rows] % 2)
    data = load(tmp_path)
    assert (data.x.dtype, data.y.tolist()) == (np.uint8, [0, 1] * 4)
    np.testing.assert_allclose(expand(data.schema, data.x), images[:8, ..., None] / 255, rtol=1e-6)
    assert (data.test_examples.features[..., 0] == images[8:]).all()

    short = gzip.decompress(Path("train-images-idx3-ubyte.gz").read_bytes())[:-1]
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(short))
    with pytest.raises(UserError, match="shorter than its header says"):
        load(tmp_path)


def test_leaf_folder(tmp_path):
    def write(path, **users):
        Path(path).parent.mkdir(exist_ok=True)
        content = {n: {"x": [[v, v, v, v] for v in y], "y": y} for n, y in users.items()}
        Path(path).write_text(json.dumps({"users": list(users), "user_data": content}))

    write("train/0.json", ann=[0, 1, 1], bob=[1])
    write("train/1.json", cy=[0, 0])
    write("test/0.json", ann=[1], cy=[0])
    data = load(tmp_path, input_shape="2,2,1")
    assert dict(zip(data.clients.names, data.clients.sizes)) == {"ann": 3, "bob": 1, "cy": 2}
    assert data.x.shape == (6, 2, 2, 1)
    assert data.x[:, 0, 0, 0].tolist() == data.y.tolist() == [0, 1, 1, 1, 0, 0]
    assert len(data.test) == 2


def test_npz_floats_are_used_as_they_are():
    x = np.arange(8.0).reshape(4, 2) * 100
    np.savez("d.npz", x=x, y=[[0, 1], [1, 0], [0, 1], [1, 0]], client=[10, 2, 2, 10])
    data = load("d.npz")
    assert (data.x == x).all()
    assert (data.schema.task.classes, data.y.tolist()) == ((0, 1), [1, 0, 1, 0])
    assert (data.clients.names.tolist(), data.clients[0].tolist()) == (["2", "10"], [1, 2])


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"features": [1]}, "must hold x, y"),
        ({"x": [[1], [2]]}, "no labels"),
        ({"x": [[1], [2]], "y": [0]}, "x has 2 rows"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "NaN or infinite"),
        ({"x": [["a"], ["b"]], "y": [0, 1]}, "not real numbers"),
        ({"x": [[1], [2]], "y": np.array([{}, {}])}, "allow_pickle=False"),
    ],
)
def test_bad_npz(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load("d.npz")


def test_input_shape_never_mixes_axes():
    with pytest.raises(UserError, match=r"shape \(2, 3\)"):
        load((np.zeros((4, 2, 3)), [0, 1, 0, 1]), input_shape="3,2,1")


@pytest.mark.parametrize("name", builtin.NAMES)
def test_built_in_sets(name):
    expected = {
        "synthetic": 10,
        "digits": 10,
        "iris": 3,
        "wine": 3,
        "breast_cancer": 2,
        "diabetes": 1,
    }
    assert load(name).schema.task.num_outputs == expected[name]


def test_synthetic_follows_the_paper():
    data, iid = load("synthetic", num_clients=200), load("synthetic", synthetic_iid=True)
    assert data.clients.sizes.min() >= 50
    assert np.median(data.clients.sizes) == pytest.approx(50 + np.e**4, rel=0.25)
    largest = data.x[data.clients[int(data.clients.sizes.argmax())]]
    np.testing.assert_allclose(largest.var(axis=0), np.arange(1, 61) ** -1.2, rtol=0.15)
    centres = np.array([data.x[data.clients[k]].mean() for k in range(200)])
    assert centres.std() == pytest.approx(1, abs=0.2)
    assert np.abs(iid.x.mean(axis=0)).max() < 0.05
