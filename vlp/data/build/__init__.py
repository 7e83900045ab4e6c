"""Write shards from any source, verify them, and count what they hold."""
