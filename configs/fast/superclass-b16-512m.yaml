# SuperClass ViT-B/16 on 512 million samples, with the time-saving settings of fast/superclass.
#   deepspeed --hostfile hostfile --module vlp.train fast/superclass-b16-512m data.train=SHARDS run_dir=runs/fast-b16
# Those settings were measured only on a small tower. This recipe has never been run to its end.
base: paper/superclass-b16-512m
model:
  image: {args: {patch_dropout: 0.5}}
# Web captions hold nearly every token, so the head keeps them all.
objective: {markers: false, prior_bias: true, head_init: 0.02}
train: {first_sizes: [[0.9, 112]]}
