"""Small pieces that change a round. Each has its formula and source in its docstring."""
