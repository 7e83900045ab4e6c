# The four image-only methods on one ViT, at equal samples seen.
#   vlp sweep image-only --out DIR data.train=SHARDS eval.train=SHARDS eval.data=DATA
overrides: [eval.task=knn, eval.at_start=true, engine.name=torch]
seeds: [0]
columns: [start/top1, top1, gflop_per_sample, minutes]
rows:
  DCL:
    - cpu/ocl
    - "objective={name: dcl, projector: [256, 64], temperature: 0.2}"
    - "data={crop_area: [0.3, 1.0], jitter: [0.4, 0.4, 0.4, 0.1], blur_share: 0}"
  OCL: [cpu/ocl]
  SlotMIM: [cpu/slotmim]
  CG-SSL: [cpu/cgssl]
