# MoCo v3 ViT-B/16 on ImageNet for 300 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/mocov3 data.train=SHARDS run_dir=runs/mocov3
# Published: linear probe 76.7%, and 83.2% after fine-tuning. Here the tower has timm's
# initialisation and learned positions.
# It has not been reproduced here.
model:
  image:
    name: timm:vit_base_patch16_224.mae  # The weights are new; the tag only sets the normalisation.
    size: 224
    pooling: class
    crop_fraction: 0.875
objective: {name: mocov3}
optimizer:
  lr: 1.5e-4
  lr_scaling: linear
  warmup: 0.1333
  weight_decay: 0.1
  betas: [0.9, 0.999]
  eps: 1.0e-8
train: {epochs: 300, batch_size: 4096, micro_batch_size: auto}
