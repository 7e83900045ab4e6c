"""Evaluation of frozen models: features once, then one file for each protocol."""
