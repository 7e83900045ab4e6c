# MAE's fine-tuning of a ViT-L on ImageNet.
#   deepspeed --hostfile hostfile --module vlp.train paper/finetune-l init_from=MODEL data.train=imagenet/train run_dir=runs/finetune-l
# It has not been reproduced here. docs/transfer.md lists how it departs from the paper.
base: paper/finetune
objective: {layer_decay: 0.75, drop_path: 0.2}
optimizer: {lr: 1.0e-3, warmup: 0.1}
train: {epochs: 50}
