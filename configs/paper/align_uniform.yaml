# Alignment and uniformity on STL-10 at 64 px for 200 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/align_uniform data.train=SHARDS run_dir=runs/align_uniform
# Published by DCL's authors: linear probe 83.2%. That run used another tower than this ResNet-18.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet18", size: 64, crop_fraction: 0.875}
objective: {name: align_uniform}
optimizer:
  name: sgd
  lr: 0.12
  lr_scaling: linear
  warmup: 0
  drops: [0.775, 0.85, 0.925]
  weight_decay: 1.0e-4
train: {epochs: 200, batch_size: 768, micro_batch_size: auto}
