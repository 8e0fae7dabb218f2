"""The server's side of [privacy]: secure sums over a Grid, and what a private run may release."""
