# A reconstruction of CG-SSL: ViT-B/16 on ImageNet for 800 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/cgssl data.train=SHARDS run_dir=runs/cgssl
# No published score is recorded here. The authors' code and full paper are not public.
# They state five losses of equal weight, and 4 concept tokens, or 6 for scenes. The form of the three
# losses beyond iBOT's is a choice, as docs/methods.md says: the reconstruction is a mixture's
# likelihood. So are the run's length and the overlapping crops. The rest is that of iBOT's ViT-S.
# If init_from is an ibot run with the same tower and head, this run begins at phase 2.
# It has not been reproduced here.
base: paper/ibot
model:
  image:
    name: timm:vit_base_patch16_224.mae  # The weights are new; the tag only sets the normalisation.
    args: {drop_path_rate: 0.1}
objective: {name: cgssl}
train: {batch_size: 256}
