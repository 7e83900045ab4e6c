# iBOT ViT-S/16 on ImageNet for 800 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/ibot data.train=SHARDS run_dir=runs/ibot
# No published score of this run is recorded here. The authors' ViT-B/16: linear probe 79.5%, kNN
# 77.1%, and 84.0% after fine-tuning.
# It has not been reproduced here.
base: paper/dino
objective: {name: ibot, learn_gain: true}
optimizer: {warmup: 0.0125}
train: {epochs: 800, batch_size: 1024}
