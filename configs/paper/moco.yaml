# MoCo v2 ResNet-50 on ImageNet for 100 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/moco data.train=SHARDS run_dir=runs/moco
# Published by Lightly: linear probe 61.5%. Here BatchNorm sees the global batch, where the authors
# shuffle the keys among devices. Add objective.decoupled=true for DCL's loss on the queue.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: moco}
optimizer: {name: sgd, lr: 0.03, lr_scaling: linear, warmup: 0, weight_decay: 1.0e-4}
train: {epochs: 100, batch_size: 256, micro_batch_size: auto}
