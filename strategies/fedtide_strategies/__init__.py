"""Federated methods as recipes over small stages, and the Flower Strategy that hosts them."""
