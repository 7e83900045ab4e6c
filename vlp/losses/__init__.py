"""Stateless loss functions. Each returns a sum, which the loop divides by the global count."""
