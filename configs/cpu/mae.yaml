# MAE on a small ViT at 32 px, in minutes on two cores.
#   vlp train cpu/mae data.train=shards run_dir=runs/mae
# docs/results.md has its score on CIFAR-10.
base: cpu/ocl
objective: {name: mae, decoder_width: 64, decoder_layers: 1, decoder_heads: 2}
