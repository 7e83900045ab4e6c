# DCL ResNet-18 with the CIFAR stem, on CIFAR-10 for 200 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/dcl-cifar10 data.train=SHARDS run_dir=runs/dcl-cifar10
# No published score of this tower is recorded here; paper/dcl-cifar10-resnet50 has the ResNet-50's.
# The optimiser, the temperature and the views have not been checked against the paper.
# It has not been reproduced here.
data: {jitter: [0.4, 0.4, 0.4, 0.1], blur_share: 0}
model:
  image: {name: "timm:resnet18", args: {cifar_stem: true}, size: 32}
objective: {name: dcl, temperature: 0.07}
optimizer: {name: sgd, lr: 0.03, lr_scaling: linear, warmup: 0, weight_decay: 5.0e-4}
train: {epochs: 200, batch_size: 128, micro_batch_size: auto}
