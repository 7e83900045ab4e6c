# LLaVA 1.5's first stage: the projector to Vicuna-7B, on 558,000 captions.
#   deepspeed --hostfile hostfile --module vlp.train paper/llava init_from=MODEL data.train=captions run_dir=runs/llava
# It has not been reproduced here. docs/transfer.md lists how it departs from the paper.
objective: {name: llava, language_model: "hf:lmsys/vicuna-7b-v1.5", template: plain}
optimizer: {lr: 1.0e-3, warmup: 0.03, weight_decay: 0.0, betas: [0.9, 0.999], eps: 1.0e-8, clip_norm: 1.0}
train: {epochs: 1, batch_size: 256, micro_batch_size: 4}
