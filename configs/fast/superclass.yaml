# SuperClass on a six-block ViT, with the settings that reach a given score soonest.
#   vlp train fast/superclass data.train=shards run_dir=runs/fast
# docs/speed.md shows what each setting gains on Flickr8k.
model:
  image:
    name: open_clip:ViT-B-16
    args: {layers: 6, width: 192, patch_size: 8, patch_dropout: 0.5}
    size: 64
    pooling: mean
objective: {name: superclass, vocabulary: seen, prior_bias: true, head_init: 0.02}
optimizer: {lr: 1.0e-3, warmup: 0.05}
train: {steps: 600, batch_size: 128, first_sizes: [[0.9, 32]]}
