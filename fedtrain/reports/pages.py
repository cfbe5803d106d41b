"""Fills the HTML templates. Everything that goes in is escaped."""

from __future__ import annotations

import base64

import jinja2

from fedtrain.reports.names import heading, in_words, test_heading
from fedtrain.tasks.metrics import figure


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_ENVIRONMENT.filters.update(
    figure=figure, data_url=_data_url, words=in_words, heading=heading, test_heading=test_heading
)


def render(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(template).render(**values)
