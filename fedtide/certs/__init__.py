"""The small certificate authority (CA) behind `fedtide certs`."""
