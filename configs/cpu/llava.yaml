# LLaVA's first stage, from DINOv2-small to SmolLM2-135M, in minutes on two cores.
#   vlp train cpu/llava data.train=shards run_dir=runs/llava
#   vlp eval caption runs/llava flickr8k/dev.token.txt --images flickr8k/images --limit 100
# It downloads both models (360 MB). docs/results.md has its score on Flickr8k.
init_from: hf:facebook/dinov2-small
model:
  # Each patch is a token of the language model, and those decide the cost.
  image: {size: 70, crop_fraction: 1.0}
objective: {name: llava, language_model: "hf:HuggingFaceTB/SmolLM2-135M-Instruct", template: plain}
optimizer: {lr: 2.0e-3, warmup: 0.03, weight_decay: 0.0, clip_norm: 1.0}
train: {steps: 600, batch_size: 8}
