"""The Task, local training, the Flower ClientApp and the connection to a server."""
