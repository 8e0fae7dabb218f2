"""The ledger: each round's record, who writes and reads it, and the verdict that follows from it."""
