# LiT on DINOv2-small at 112 px: a useful pair of encoders, in minutes on two cores.
#   vlp train cpu/lit-dinov2 data.train=shards run_dir=runs/lit-dinov2
# It downloads the tower (88 MB). docs/results.md has its score on Flickr8k.
base: cpu/lit
init_from: hf:facebook/dinov2-small
model:
  image: {size: 112, crop_fraction: 1.0, pooling: class+mean}
  text: {layers: 2, width: 256, heads: 4, dropout: 0.1}
objective: {embed_dim: 256}
optimizer: {weight_decay: 1.0}
train: {steps: 800}
