"""Finds the Python state that a call reads, for the engine to check before each replay."""
