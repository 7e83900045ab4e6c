# CG-SSL's multi-label table: your model beside its baselines, by a linear probe on frozen features.
#   vlp suite multilabel --out DIR data=FOLDER model=RUN
# FOLDER holds what data_prep/ wrote, with COCO 2014. It has never been run on these data sets.
# The paper's own probe and scores are not public, so this one is a choice.
models:
  yours: "{model}"
  DINO B/16: timm:vit_base_patch16_224.dino
  MAE B/16: hf:facebook/vit-mae-base
data:
  Pascal VOC:
    data: "{data}/pascal_labels/test"
    train: "{data}/pascal_labels/train"
    tasks: [multilabel]
  COCO:
    data: "{data}/coco_instances/val2014"
    train: "{data}/coco_instances/train2014"
    tasks: [multilabel]
  Visual Genome:
    data: "{data}/visual_genome/test"
    train: "{data}/visual_genome/train"
    tasks: [multilabel]
