# Barlow Twins ResNet-50 on ImageNet for 100 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/barlow data.train=SHARDS run_dir=runs/barlow
# Published by Lightly: linear probe 62.9%.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: barlow}
optimizer:
  name: lars
  lr: 0.2
  lr_scaling: linear
  vector_lr: 0.024
  warmup: 0.1
  weight_decay: 1.5e-6
train: {epochs: 100, batch_size: 256, micro_batch_size: auto}
