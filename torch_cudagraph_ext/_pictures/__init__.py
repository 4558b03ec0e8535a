"""Draws a graph, with its nodes grouped by module, and the timeline of a profile."""
