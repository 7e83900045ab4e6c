# DINOv2-small and MiniLM, both frozen, with a tagging head: the best pair that two cores train.
#   vlp train cpu/frozen-pair data.train=shards run_dir=runs/pair
# It downloads both encoders (180 MB). docs/results.md has its scores on Flickr8k.
base: cpu/head-dinov2
model:
  image: {size: 140}
  text: hf:sentence-transformers/all-MiniLM-L6-v2
objective:
  name: frozen_pair
  tokenizer: words
  prior_bias: true
  head_init: 0.02
train: {steps: 400, batch_size: 512}
