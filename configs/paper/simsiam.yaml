# SimSiam ResNet-50 on ImageNet for 100 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/simsiam data.train=SHARDS run_dir=runs/simsiam
# Published: linear probe 68.1%.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: simsiam}
optimizer: {name: sgd, lr: 0.05, lr_scaling: linear, warmup: 0, weight_decay: 1.0e-4}
train: {epochs: 100, batch_size: 512, micro_batch_size: auto}
