"""The small certificate authority behind `fedtide certs`."""
