"""Computes a loss or a metric over a whole data set, although the model sees one batch at a time."""
