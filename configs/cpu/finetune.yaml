# Fine-tune ResNet-18 at 64 px on a few thousand labelled images, in minutes on two cores.
#   vlp train cpu/finetune data.train=shards run_dir=runs/finetune
#   vlp eval classify runs/finetune cifar10/test
# docs/results.md has its score on CIFAR-10.
init_from: timm:resnet18.a1_in1k
data: {crop_area: [0.6, 1.0]}
model:
  image: {size: 64, crop_fraction: 1.0}
# A few epochs are too few for the published strength of augmentation.
objective:
  {name: finetune, layer_decay: 0.9, drop_path: 0.0, rand_augment: rand-m5-n1-mstd0.5-inc1, erase_share: 0.1, mixup: 0.1, cutmix: 0.1}
optimizer: {lr: 2.0e-3, warmup: 0.1, weight_decay: 0.05, betas: [0.9, 0.999], eps: 1.0e-8}
train: {samples: 20000, batch_size: 64}
