# MAE's augmented linear probe, which SuperClass reports, on labelled shards.
#   deepspeed --hostfile hostfile --module vlp.train paper/linear-probe init_from=MODEL data.train=imagenet/train run_dir=runs/probe
#   vlp eval classify runs/probe imagenet/val
# Published on ImageNet for SuperClass ViT-L after 12.8 billion samples: 85.0%.
# It has not been reproduced here. It normalises by the global batch, not by one device's.
model:
  image: {crop_fraction: 0.875}
objective: {name: linear_probe}
optimizer: {name: lars, lr: 0.1, lr_scaling: linear, warmup: 0.1111, weight_decay: 0.0}
train: {epochs: 90, batch_size: 16384, micro_batch_size: 512}
