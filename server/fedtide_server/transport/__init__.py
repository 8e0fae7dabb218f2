"""The Flower Grids over which the server reaches its clients."""
