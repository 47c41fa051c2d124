"""Submitting steps on views: to one queue, to several, or to a graph."""
