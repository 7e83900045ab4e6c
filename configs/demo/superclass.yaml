# The image encoder of `vlp demo`: a narrow ResNet that learns synthetic shapes.
#   vlp train demo/superclass data.train=demo/shards run_dir=demo/tower
data: {crop_area: [0.8, 1.0], flip: true}
model:
  image:
    name: timm:resnet10t
    args: {channels: [16, 32, 64, 64], stem_width: 16}
    size: 40
objective: {name: superclass, vocabulary: seen, prior_bias: true, head_init: 0.1}
optimizer: {lr: 4.0e-3, warmup: 0.1, weight_decay: 0.05}
train: {steps: 500, batch_size: 64}
