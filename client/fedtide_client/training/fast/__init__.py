"""Faster engines that give the reference loop's results."""
