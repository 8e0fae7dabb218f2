"""Who is on the roster, how a client is admitted, and when enough are there for a round."""
