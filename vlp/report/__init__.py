"""Pages that open offline: the report of some runs, and the hits of a search."""
