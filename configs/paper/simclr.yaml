# SimCLR ResNet-50 on ImageNet for 100 epochs, with the settings of Lightly's benchmark.
#   deepspeed --hostfile hostfile --module vlp.train paper/simclr data.train=SHARDS run_dir=runs/simclr
# Published there: linear probe 63.2%, and 65.1% with DCL's loss (objective.name=dcl).
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: simclr}
optimizer: {name: lars, lr: 1.2, lr_scaling: sqrt, warmup: 0.1, weight_decay: 1.0e-6}
train: {epochs: 100, batch_size: 256, micro_batch_size: auto}
