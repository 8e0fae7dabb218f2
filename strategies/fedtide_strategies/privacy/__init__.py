"""Client-level differential privacy: correlated noise, its accounting, and the stages that apply it."""
