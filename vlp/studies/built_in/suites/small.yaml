# Frozen towers on the small data sets, in minutes on two cores.
#   vlp suite small --out DIR data=FOLDER tower=RUN
# FOLDER holds cifar10/ and camvid/, and RUN is a run of cpu/superclass.
models:
  DINOv2-small: {model: "hf:facebook/dinov2-small", image_size: 112}
  ResNet-18: {model: "timm:resnet18.a1_in1k", image_size: 112}
  cpu/superclass: "{tower}"
data:
  CIFAR-10:
    data: "{data}/cifar10/test"
    train: "{data}/cifar10/train"
    train_limit: 5000
    # attentive comes first: it caches pooled features too, so the other tasks encode nothing.
    tasks: [attentive, {task: fewshot, name: 10-shot}, knn, linear]
  CamVid:
    data: "{data}/camvid/images/val"
    masks: "{data}/camvid/annotations/val"
    train: "{data}/camvid/images/train"
    train_masks: "{data}/camvid/annotations/train"
    classnames: "{data}/camvid/classnames.txt"
    ignore: 11
    tasks: [{task: linear-seg, metrics: [miou, knn_miou]}]
