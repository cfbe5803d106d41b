"""Moves a graph's variables to and from plain arrays, by name."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fedtrain.bridge import tf

v1 = tf.compat.v1
Values = Mapping[str, np.ndarray]


class GraphVariables:
    """Reads and writes a graph's variables. Make it once the default graph has them all."""

    def __init__(self) -> None:
        self._reads, self._writes = {}, {}
        for variable in v1.global_variables():
            # A mirrored variable has a copy for each replica.
            copies = getattr(variable, "values", [variable])
            fed = v1.placeholder(variable.dtype.base_dtype, variable.shape)
            name = copies[0].op.name
            self._reads[name] = tf.convert_to_tensor(copies[0])
            self._writes[name] = (fed, tf.group([copy.assign(fed) for copy in copies]))

    def read(self, session: tf.compat.v1.Session) -> dict[str, np.ndarray]:
        return session.run(self._reads)

    def write(self, session: tf.compat.v1.Session, values: Values) -> None:
        """Assigns `values` by name. Variables that it lacks stay as they are."""
        names = [name for name in self._writes if name in values]
        feeds = {self._writes[name][0]: values[name] for name in names}
        session.run([self._writes[name][1] for name in names], feeds)
