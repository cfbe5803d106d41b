"""What a finished run returns."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

from fedtrain.runs import step_outputs


@dataclasses.dataclass(frozen=True)
class Result:
    """A view of a run directory's summary.json and metrics.jsonl."""

    run_dir: Path
    summary: dict[str, Any] = dataclasses.field(repr=False)
    history: list[dict[str, Any]] = dataclasses.field(repr=False)

    @property
    def test(self) -> dict[str, Any]:
        """The exported model's metrics on the test set."""
        return self.summary["test"]

    @property
    def step(self) -> int:
        return self.summary["step"]

    @property
    def step_outputs(self) -> dict[str, Any]:
        """What a `step_fn` returned, by name, as NumPy arrays joined over all the steps."""
        return step_outputs.read(self.run_dir)

    def to_dict(self) -> dict[str, Any]:
        """Returns the summary with `run_dir` and `history`, as values that json.dumps takes."""
        return copy.deepcopy(
            {**self.summary, "run_dir": str(self.run_dir), "history": self.history}
        )
