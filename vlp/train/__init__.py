"""Training: recipes, the one loop, engines and checkpoints."""
