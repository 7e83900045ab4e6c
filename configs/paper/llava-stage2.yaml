# LLaVA 1.5's second stage: the language model too, on 665,000 conversations.
#   deepspeed --hostfile hostfile --module vlp.train paper/llava-stage2 init_from=runs/llava data.train=conversations run_dir=runs/llava-stage2
# It has not been reproduced here. docs/transfer.md lists how it departs from the paper.
base: paper/llava
objective: {language_model: null, stage: 2, template: chat, pad: true}
optimizer: {lr: 2.0e-5}
# ZeRO-3 gathers all weights for each micro-batch, so here recomputing is cheaper than accumulating.
train: {batch_size: 128, micro_batch_size: 4, activation_checkpointing: true}
engine: {zero_stage: 3}
