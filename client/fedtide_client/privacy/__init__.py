"""A client's side of [privacy]: its own terms, DP-SGD, and the account of what it has spent."""
