"""Reads data as training and prediction do, without TensorFlow."""

import json
from pathlib import Path

from fedtrain import Config
from fedtrain.data import loading
from fedtrain.data.labels import read_labels
from fedtrain.data.reading import Reading
from tests.helpers import NO_SPLIT
from tests.training import prepare


def saved(data, name="t.csv"):
    """Text of several lines, or bytes, stands for a file with that content."""
    if isinstance(data, bytes) or (isinstance(data, str) and "\n" in data):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return name
    return data


def load(data, **options):
    return prepare(Config.from_options(data=saved(data), **{"label": "y", **NO_SPLIT, **options}))[
        0
    ]


def cells(data):
    features = getattr(data, "examples", data).features.astype(object)
    return features.where(features.notna(), None).to_dict("list")


def kinds(data):
    return [column.kind for column in data.schema.columns]


def later(trained, data, labelled=False, **options):
    """The typed examples that a model of the data set `trained` would get."""
    schema = type(trained.schema).from_dict(json.loads(json.dumps(trained.schema.to_dict())))
    config = Config.from_options(**{**schema.reading, "separator": None, **options})
    settings = loading.settings_for(schema, config.select(Reading))
    examples = loading.for_model(saved(data, "later.csv"), schema, settings, labelled)
    return read_labels(examples, settings)[0] if labelled else examples
