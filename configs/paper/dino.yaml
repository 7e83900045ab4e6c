# DINO ViT-S/16 on ImageNet for 100 epochs, with the authors' default settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/dino data.train=SHARDS run_dir=runs/dino
# No published score of this run is recorded here. Their ViT-B/16: linear probe 78.2%, kNN 76.1%.
# It has not been reproduced here.
model:
  image:
    name: timm:vit_small_patch16_224.dino  # The weights are new; the tag only sets the normalisation.
    args: {drop_path_rate: 0.1}
    size: 224
    pooling: class
    crop_fraction: 0.875
objective: {name: dino}
optimizer:
  lr: 5.0e-4
  lr_scaling: linear
  final_lr: 1.0e-6
  warmup: 0.1
  weight_decay: 0.04
  final_weight_decay: 0.4
  betas: [0.9, 0.999]
  eps: 1.0e-8
train: {epochs: 100, batch_size: 512, micro_batch_size: auto}
