# DCL ResNet-50 on ImageNet for 200 epochs, with the authors' tuned temperature and rate.
#   deepspeed --hostfile hostfile --module vlp.train paper/dcl data.train=SHARDS run_dir=runs/dcl
# Published: linear probe 67.8%, and 65.9% before tuning, against SimCLR's 61.8%. SGD, its decay and
# the lack of a warm-up are MoCo's, and have not been checked against the paper.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: dcl, temperature: 0.2}
optimizer: {name: sgd, lr: 0.07, lr_scaling: linear, warmup: 0, weight_decay: 1.0e-4}
train: {epochs: 200, batch_size: 256, micro_batch_size: auto}
