"""Faster engines that give the reference loop's results. Only this package uses private parts of torch."""
