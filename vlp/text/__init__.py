"""Captions to token ids, label bags and IDF weights."""
