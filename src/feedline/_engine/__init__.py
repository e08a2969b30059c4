"""Runs jobs on workers, and brings their results back. It knows nothing of pipes."""
