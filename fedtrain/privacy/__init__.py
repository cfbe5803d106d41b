"""The arithmetic of privacy per row: what noise costs, and how a budget is shared out."""
