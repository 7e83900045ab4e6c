"""Stateless loss functions. Most return a sum, which the loop divides by the global count."""
