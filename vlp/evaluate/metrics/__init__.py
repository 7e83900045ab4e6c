"""Metrics and their confidence intervals, as plain functions."""
