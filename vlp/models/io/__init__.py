"""Read and write model folders, checkpoints and other tools' weight files."""
