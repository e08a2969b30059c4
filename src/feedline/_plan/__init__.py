"""Turns a pipe or a dataset into stages and lanes, and runs those on the engine."""
