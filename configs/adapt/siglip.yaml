# Adapt a published SigLIP to your own pairs, and keep the weights that retrieve best.
#   vlp shards build captions.csv --val-fraction 0.1 --out shards
#   vlp train adapt/siglip data.train=shards/train eval.data=shards/val run_dir=runs/adapt
# It downloads the towers (813 MB), and is sized for two cores. On a GPU, add
#   train.batch_size=256 train.epochs=3 objective.unlocked_groups=null objective.unlocked_text_groups=null optimizer.lr=1e-5
init_from: hf:google/siglip-base-patch16-224
objective: {name: siglip, unlocked_groups: 2, unlocked_text_groups: 2}
optimizer: {lr: 3.0e-5, warmup: 0.1, weight_decay: 0.0, betas: [0.9, 0.95], clip_norm: 1.0}
train: {steps: 30, batch_size: 32, log_every: 1, checkpoint_every: 10}
eval: {task: retrieval, every: 10, at_start: true, keep_best: mean_recall}
