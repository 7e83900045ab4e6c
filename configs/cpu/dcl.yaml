# DCL on a narrow ResNet at 32 px, in minutes on two cores.
#   vlp train cpu/dcl data.train=shards run_dir=runs/dcl
# docs/results.md has its score on CIFAR-10.
data: {crop_area: [0.3, 1.0], jitter: [0.4, 0.4, 0.4, 0.1], blur_share: 0, solarise_share: 0}
model:
  image:
    name: timm:resnet10t
    args: {channels: [16, 32, 64, 128], stem_width: 16}
    size: 32
objective: {name: dcl, projector: [256, 64], temperature: 0.2}
optimizer: {lr: 3.0e-3, warmup: 0.05, weight_decay: 0.05}
train: {samples: 50000, batch_size: 128}
