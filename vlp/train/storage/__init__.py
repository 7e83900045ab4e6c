"""What a run writes: its folder, checkpoints, lease and mirror."""
