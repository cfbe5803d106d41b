"""Types the columns of a table, and encodes them as a model's input."""
