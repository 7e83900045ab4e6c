# The frozen-encoder tables of the SuperClass paper: your model after LiT, beside its baselines.
#   vlp suite superclass --out DIR data=FOLDER model=RUN
# FOLDER holds what data_prep/ wrote. It has never been run on these data sets.
# Published zero-shot ImageNet top-1: DataComp L/14 79.2%, B/16 73.5%; OpenAI L/14 75.5%.
# Published 10-shot gains of SuperClass over CLIP: ImageNet +1.6, Pets +2.2, Cars -0.1.
# The paper's linear probe is augmented: that is `vlp train paper/linear-probe`, not `linear`.
models:
  yours: "{model}"
  DataComp CLIP B/16: open_clip:ViT-B-16/datacomp_xl_s13b_b90k
  DataComp CLIP L/14: open_clip:ViT-L-14/datacomp_xl_s13b_b90k
  OpenAI CLIP L/14: open_clip:ViT-L-14/openai
  SigLIP B/16: hf:google/siglip-base-patch16-224
  DINOv2 L/14: hf:facebook/dinov2-large
data:
  ImageNet:
    data: "{data}/imagenet/val"
    train: "{data}/imagenet/train"
    tasks: [zeroshot, {task: fewshot, name: 10-shot}, linear]
  Pets:
    data: "{data}/pets/test"
    train: "{data}/pets/train"
    tasks: [{task: fewshot, name: 10-shot}]
  Cars:
    data: "{data}/cars/test"
    train: "{data}/cars/train"
    tasks: [{task: fewshot, name: 10-shot}]
  COCO:
    data: "{data}/coco/test"
    tasks: [{task: retrieval, metrics: [text_to_image_r1, image_to_text_r1]}]
