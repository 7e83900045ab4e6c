# OCL ViT-B/16 on ImageNet for 800 epochs, with the settings of the authors' instructions.
#   deepspeed --hostfile hostfile --module vlp.train paper/ocl data.train=SHARDS run_dir=runs/ocl
# Published: linear probe 74.2%, and 83.4% after fine-tuning. The mask ratio is the one that the
# authors name as best, and kappa is their code's; the paper may have 64. Their negatives come from
# one device, which objective.group=N repeats; here they come from the global batch.
# It has not been reproduced here.
base: paper/mae
objective: {name: ocl}
optimizer: {warmup: 0.05}
train: {epochs: 800, batch_size: 2048}
