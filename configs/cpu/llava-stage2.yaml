# LLaVA's second stage on the run of cpu/llava: the language model learns from conversations.
#   vlp train cpu/llava-stage2 data.train=conversations init_from=runs/llava run_dir=runs/llava-2
#   vlp eval vqa runs/llava-2 questions.json
# It is too short to learn to look. cpu/llava-questions is not.
objective: {name: llava, stage: 2, pad: true, context_length: 256}
optimizer: {lr: 1.0e-4, warmup: 0.03, weight_decay: 0.0, clip_norm: 1.0}
train: {steps: 80, batch_size: 8}
