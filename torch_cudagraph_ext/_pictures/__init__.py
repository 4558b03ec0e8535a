"""Draws a graph, with its nodes grouped by module."""
