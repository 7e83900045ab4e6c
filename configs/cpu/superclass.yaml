# SuperClass from scratch on a few thousand photos, in minutes on two cores.
#   vlp train cpu/superclass data.train=shards run_dir=runs/tower
# The same run on two ranks, one for each core:
#   deepspeed --num_accelerators 2 --module vlp.train cpu/superclass data.train=shards run_dir=runs/tower
# docs/results.md has its score on Flickr8k.
data: {crop_area: [0.7, 1.0], flip: true}
model:
  image:
    # On little data a ConvNet learns far more than a ViT, and a narrow one gets more steps.
    name: timm:resnet10t
    args: {channels: [32, 64, 128, 256], stem_width: 16}
    size: 64
objective: {name: superclass, vocabulary: seen, prior_bias: true, head_init: 0.02}
optimizer: {lr: 1.2e-3, warmup: 0.05, weight_decay: 0.3}
train: {steps: 1800, batch_size: 64}
