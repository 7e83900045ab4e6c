# SuperClass ConvNeXt-T on 1.28 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-convnext-t data.train=SHARDS run_dir=runs/superclass-convnext-t
# Published: the ResNet and the ConvNeXt are 1.64 to 2.91 points ahead of CLIP's on ImageNet.
# Their settings are not published; these are the ViT's.
# It has not been reproduced here.
base: paper/superclass-b16-1b
model: {image: "timm:convnext_tiny"}
