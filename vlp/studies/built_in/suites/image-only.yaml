# The frozen-encoder tables of DCL, OCL, SlotMIM and CG-SSL: your model beside their baselines.
#   vlp suite image-only --out DIR data=FOLDER model=RUN
# FOLDER holds what data_prep/ wrote. It has never been run on these data sets.
# Published: DINO B/16 76.1% by kNN on ImageNet; DINOv2 L/14 39.0% by the linear probe on ADE20K.
# The papers' linear probes are augmented: that is `vlp train paper/linear-probe`, not `linear`.
models:
  yours: "{model}"
  DINO B/16: timm:vit_base_patch16_224.dino
  DINOv2 L/14: hf:facebook/dinov2-large
  MAE B/16: hf:facebook/vit-mae-base
  BEiT B/16: hf:microsoft/beit-base-patch16-224-pt22k
  I-JEPA H/14: hf:facebook/ijepa_vith14_1k
data:
  ImageNet:
    data: "{data}/imagenet/val"
    train: "{data}/imagenet/train"
    # A ViT-L's patches of 100,000 images take 52 GB.
    tasks: [knn, linear, {task: attentive, train_limit: 100000}]
  CIFAR-10:
    data: "{data}/cifar10/test"
    train: "{data}/cifar10/train"
    tasks: [{task: knn, k: 200, temperature: 0.1}]
  STL-10:
    data: "{data}/stl10/test"
    train: "{data}/stl10/train"
    tasks: [linear]
  ADE20K:
    data: "{data}/ade20k/val"
    train: "{data}/ade20k/train"
    ignore: 0
    tasks: [{task: linear-seg, metrics: [miou, knn_miou]}]
  Pascal VOC:
    data: "{data}/pascal/val"
    train: "{data}/pascal/train"
    tasks: [linear-seg, {task: discovery, metrics: [jaccard, mbo, fg_ari]}]
