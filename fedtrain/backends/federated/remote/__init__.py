"""Federated rounds whose clients keep their own rows, so that each round is a question."""
