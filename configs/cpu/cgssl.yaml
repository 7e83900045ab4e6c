# A reconstruction of CG-SSL on a small ViT at 32 px, in minutes on two cores.
#   vlp train cpu/cgssl data.train=shards run_dir=runs/cgssl
# The authors released no code: docs/methods.md says which parts are choices.
# docs/results.md has its score on CIFAR-10.
base: cpu/ibot
objective:
  name: cgssl
  projector: [192, 64]
  prototypes: 256
  local_crops: 0
  momentum: 0.98
  teacher_temperature: [0.04, 0.04]
  concept_layers: 1
  concept_heads: 3
  concept_prototypes: 256
  decoder_width: 96
  concept_lr: 3
  reconstruction_softness: 0.15
train: {samples: 100000}
