"""Windows of rounds, and the availability cycle that sets their length."""
