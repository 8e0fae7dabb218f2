"""A site that stays up from study to study. Only its child process, and `site show`, import torch."""
