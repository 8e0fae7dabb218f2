"""A site's own model: its personal layers, the choice of what it is given, and how well that serves it."""
