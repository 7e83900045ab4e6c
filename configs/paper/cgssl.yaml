# A reconstruction of CG-SSL: ViT-B/16 on ImageNet for 800 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/cgssl data.train=SHARDS run_dir=runs/cgssl
# No published score is recorded here. The authors' code and full paper are not public.
# From their abstract and public replies: iBOT as the base; three phases whose losses add up, all with
# weight 1; 4 concept tokens (6 for scenes) refined by plain cross-attention; masked distillation of
# each token; a feature decoder with masks of its own; regions matched across views by geometry.
# Choices: the run's length and the phases' shares, the depth, width and start of the clustering
# module and the decoder, the concept head, a mixture's squared error for the reconstruction, the formula of the
# alignment, overlapping global crops, and iBOT's ViT-S settings for everything else.
# With init_from=RUN, an ibot run of the same tower and head, it begins at phase 2.
# It has not been reproduced here.
base: paper/ibot
model:
  image:
    name: timm:vit_base_patch16_224.mae  # fresh weights; the tag gives ImageNet's normalisation
    args: {drop_path_rate: 0.1}
objective: {name: cgssl}
train: {batch_size: 256}
