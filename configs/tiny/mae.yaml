# MAE on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/mae data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
model: {image: {pooling: class}}
objective: {name: mae, decoder_width: 32, decoder_layers: 1, decoder_heads: 2}
