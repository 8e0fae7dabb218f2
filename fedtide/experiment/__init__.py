"""The experiment file: its tables, how it is read, and what is built from it."""
