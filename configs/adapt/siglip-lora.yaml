# The same blocks of SigLIP by LoRA, which needs: pip install 'vlp[lora]'
#   vlp train adapt/siglip-lora data.train=shards/train eval.data=shards/val run_dir=runs/adapt
# On a GPU, give every block an update, on fresh crops, with
#   objective.unlocked_groups=null objective.unlocked_text_groups=null objective.cached_views=null
base: adapt/siglip-cached
objective: {lora_rank: 16, text_lora_rank: 16}
optimizer: {lr: 2.0e-3}
