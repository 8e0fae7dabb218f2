"""What a run or a trace shows: whom the model learnt from, what limits it, and what to change."""
