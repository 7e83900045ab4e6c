"""The evaluation protocols, one in each file."""
