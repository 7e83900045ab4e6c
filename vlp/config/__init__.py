"""Typed settings, and the YAML recipes that fill them."""
