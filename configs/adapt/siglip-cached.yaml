# Adapt SigLIP's last two blocks on two cores, from what enters them, which is computed once.
#   vlp train adapt/siglip-cached data.train=shards/train eval.data=shards/val run_dir=runs/adapt
# The cache takes 0.6 MB for an image. docs/results.md has its scores on a catalogue.
base: adapt/siglip
objective: {unlocked_groups: 3, unlocked_text_groups: 3, cached_views: 1}
optimizer: {lr: 1.0e-4}
train: {steps: 60, checkpoint_every: 30}
eval: {every: 30}
