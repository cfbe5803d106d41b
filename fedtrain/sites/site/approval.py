"""Shows a study to whoever runs a site, and on a terminal asks before the first answer."""

from __future__ import annotations

import logging
import sys
from collections.abc import Collection

from fedtrain.config import DEFAULTS
from fedtrain.config.options import flag_text
from fedtrain.data import loading
from fedtrain.data.examples import Table
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, printable
from fedtrain.federation.base import Refused
from fedtrain.federation.client import Client
from fedtrain.sites.messages import Setup

log = logging.getLogger(__name__)


def describe(setup: Setup, client: Client) -> str:
    """Returns the study's flags, the columns that it uses, and how it protects them."""
    terms = setup.terms
    options = {n: tuple(v) if isinstance(v, list) else v for n, v in terms.options.items()}
    flags = [f"--{name}={flag_text(v)}" for name, v in options.items() if v != DEFAULTS[name]]
    flags += [f"--group_by={terms.group_by}"] * bool(terms.group_by)
    if terms.purpose == "describe" and not options.get("event_column"):
        flags = [flag for flag in flags if not flag.startswith("--task=")]
    used = "all the values of the arrays"
    if isinstance(client.source, Table):
        reading, table = client.reading, client.source.named_like([client.reading.label])
        others = [*reading.labels_among(table.frame.columns), reading.weight_column]
        names = [*loading.feature_names(table, reading), *others, *reading.time_column]
        if terms.purpose == "evaluate":
            assert setup.encoding is not None
            columns = Schema.from_dict(setup.encoding.encoding).given_columns
            names = [*(column.name for column in columns), *others, *reading.time_column]
        used = ", ".join(dict.fromkeys(filter(None, [*names, terms.group_by])))
    sums = (
        "masked" if terms.secure_aggregation else "NOT masked, so the coordinator sees this site's"
    )
    lines = (
        f"Study {terms.study}: {' '.join([terms.purpose, *flags])}",
        f"It uses: {used}.",
        f"Its sums are {sums}. A total holds {terms.min_sites} or more of its {terms.sites} sites.",
    )
    config = client.config
    size = f"epsilon {config.target_epsilon:g}" if config.target_epsilon else "no stated budget"
    noise = f"This site adds noise to all that it sends, with {size} for each row."
    return "\n".join(map(printable, [*lines, *[noise] * config.protects_rows]))


def obtain(setup: Setup, client: Client, share_values: Collection[str], asks: bool) -> None:
    """Returns if the site takes part. Without a terminal, starting `join` was its consent."""
    if isinstance(client.source, Table):
        loading.require(client.source.named_like(share_values), share_values, "--share_values")
    elif share_values:
        raise UserError("--share_values would be ignored: the data is not a table. Remove it.")
    if not (asks and sys.stdin and sys.stdin.isatty()):
        log.info("%s", describe(setup, client))
        return
    print(
        describe(setup, client), "Take part? [y/N] ", sep="\n", end="", file=sys.stderr, flush=True
    )
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refused(
            "This site takes no part in the study, and has told nothing of its data.", "declined"
        )
