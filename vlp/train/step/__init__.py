"""One training step: the exact gradient on any layout, and the update."""
