# CatLIP ViT-B/16: binary cross-entropy on 24,320 WordNet nouns.
#   deepspeed --hostfile hostfile --module vlp.train paper/catlip data.train=SHARDS run_dir=runs/catlip
# Published on ImageNet: 84.2% after fine-tuning. That run varied its resolution from 128 to 320.
# It has not been reproduced here.
data: {crop_area: [0.08, 1.0], flip: true}
model:
  image: {name: "open_clip:ViT-B-16", size: 224}
objective: {name: superclass, loss: bce, tokenizer: wordnet, context_length: null}
optimizer: {lr: 1.0e-3, final_lr: 1.0e-5, warmup: 0.05, weight_decay: 0.2, betas: [0.9, 0.999], eps: 1.0e-8, clip_norm: 1.0}
train: {steps: 200000, batch_size: 65536, micro_batch_size: auto}
