"""Encode a data set once, on all ranks, and cache its features."""
