# SuperClass's zero-shot segmentation by MaskCLIP: your model after LiT, beside CLIP.
#   vlp suite maskclip --out DIR data=FOLDER model=RUN
# FOLDER holds what data_prep/ wrote. It has never been run on these data sets.
models:
  yours: "{model}"
  DataComp CLIP B/16: open_clip:ViT-B-16/datacomp_xl_s13b_b90k
  OpenAI CLIP B/16: open_clip:ViT-B-16/openai
data:
  Pascal Context: {data: "{data}/pascal_context/val", tasks: [zeroshot-seg]}
  COCO-Stuff: {data: "{data}/coco_stuff/val", tasks: [zeroshot-seg]}
