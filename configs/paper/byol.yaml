# BYOL ResNet-50 on ImageNet for 100 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/byol data.train=SHARDS run_dir=runs/byol
# Published by Lightly: linear probe 62.5%.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: byol}
optimizer: {name: lars, lr: 0.45, lr_scaling: linear, warmup: 0.1, weight_decay: 1.0e-6}
train: {epochs: 100, batch_size: 256, micro_batch_size: auto}
