"""Federated learning on Flower that trains the right model when clients come and go."""
