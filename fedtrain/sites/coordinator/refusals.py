"""What the coordinator is told when a site gives up. The site's own screen has the details."""

from __future__ import annotations

from fedtrain.errors import printable
from fedtrain.sites.messages import Refusal

_REASONS = {
    "version": "runs another version of fedtrain",
    "option": "does not take one of the run's options",
    "code": "has no matching copy of --{subject}, which it must give to join",
    "masking": "refuses to send its sums without --secure_aggregation, or with weaker masks",
    "min_sites": "refuses totals of so few sites, unless it joins with the same --min_sites",
    "budget": "refuses the study under its --max_epsilon, which needs --privacy_unit=row and room",
    "noise": "was asked for something without noise in a study with privacy per row",
    "declined": "declines to take part",
    "values": "names the values of {subject!r} only with --share_values, and has been told why",
    "data": "cannot read its data, and has been told why",
    "query": "cannot run its --query, and has been told why",
    "unlike": (
        "has values unlike those that the model was trained on. It may correct them, or evaluate "
        "may go on with --accept_differences={subject}"
    ),
    "many_terms": "has too few rows for so many terms",
    "no_column": "has no column {subject!r}",
    "other_data": "has come back with other data than it began the run with, and is refused",
    "few_rows": "would train on fewer rows than its --min_count",
    "no_state": "has lost the state that it kept in its --site_dir",
    "model": "cannot train the model, and has been told why",
}


def explain(site: str, refusal: Refusal) -> str:
    reason = _REASONS.get(refusal.code, "has failed, and has been told why")
    return f"{site} {reason.format(subject=printable(refusal.subject[:200]))}."
