"""The tasks that come with Fedtide."""
