# A calibrated tagger on DINOv2-small at 126 px, in minutes on two cores.
#   vlp train cpu/head-dinov2 data.train=shards run_dir=runs/head
# It downloads the tower (88 MB). docs/results.md has its scores on Flickr8k.
base: cpu/head
init_from: hf:facebook/dinov2-small
model:
  # A larger size scores better, even on photos of 112 px, and takes longer to encode.
  image: {size: 126, crop_fraction: 1.0, pooling: class+mean}
