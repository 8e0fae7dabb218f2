"""A client's part in a probe round."""
