"""A client process's connection to the server."""
