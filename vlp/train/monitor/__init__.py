"""What watches a run: its log, speed, memory, collapse and faults."""
