"""Questions about the clients' rows, and the `Federation` that gives the total of their answers."""
