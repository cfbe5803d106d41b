"""How the parts of a summary are named for people."""

from __future__ import annotations

from fedtrain.tasks.metrics import Metrics


def by_model(per_client: Metrics) -> dict[str, Metrics]:
    """A summary's spreads over the clients, by the model that they describe."""
    main = "personal" if "exported" in per_client else "global"
    spreads = {name: figures for name, figures in per_client.items() if name != "metric"}
    return {main if name == "global" else name: figures for name, figures in spreads.items()}
