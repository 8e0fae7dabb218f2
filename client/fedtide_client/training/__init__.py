"""Local training: from the server's model and a client's data to that client's update."""
