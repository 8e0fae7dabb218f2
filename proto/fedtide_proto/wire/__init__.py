"""The gRPC protocol that carries Flower messages: its schema, framing, limits and TLS."""
