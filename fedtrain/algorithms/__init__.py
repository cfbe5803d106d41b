"""The mathematics of a round. Each piece has its formula and its source in its docstring."""
