"""What a run or a trace shows: which clients the model learnt from, what limits it, and what to change."""
