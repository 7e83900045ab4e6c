# LLaVA's second stage, long enough to answer yes/no questions about objects from the image.
#   vlp train cpu/llava-questions data.train=conversations init_from=runs/llava run_dir=runs/llava-2
# docs/results.md has its score on Flickr8k.
base: cpu/llava-stage2
objective: {projector_lr: 20}
optimizer: {lr: 5.0e-5}
train: {steps: 400}
