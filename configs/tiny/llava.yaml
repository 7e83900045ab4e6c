# LLaVA with a random two-block language model. It runs in seconds on captions or conversations.
#   vlp train tiny/llava data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-llava
# Here runs/tiny is a run of tiny/superclass. Any other model serves too.
base: tiny/superclass
objective: {name: llava, language_model: tiny, stage: 2}
train: {batch_size: 8}
