"""Pipes and their operators, one family to a file."""
