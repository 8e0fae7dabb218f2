"""What belongs to a site and outlives a run. Nothing here imports torch."""
