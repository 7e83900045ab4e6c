# CapPa ViT-B/16 with a six-block decoder.
#   deepspeed --hostfile hostfile --module vlp.train paper/cappa data.train=SHARDS run_dir=runs/cappa
# No published score of this run is recorded here. That run used Adafactor and a plain resize; this
# uses AdamW with the same decay for each step, and CLIP's light crop.
# It has not been reproduced here.
model:
  image: {name: "open_clip:ViT-B-16", size: 224, pooling: mean}
objective: {name: cappa, tokenizer: "hf:google-t5/t5-small"}
optimizer: {lr: 1.0e-3, warmup: 0.0273, weight_decay: 0.1, betas: [0.9, 0.95], clip_norm: 1.0}
train: {steps: 366500, batch_size: 8192, micro_batch_size: auto}
