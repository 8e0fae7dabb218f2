"""Stages that withstand up to f clients which send anything. See docs/explanation/reliability.md."""
