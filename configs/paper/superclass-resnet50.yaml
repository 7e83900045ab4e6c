# SuperClass ResNet-50 on 1.28 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-resnet50 data.train=SHARDS run_dir=runs/superclass-resnet50
# Published: the ResNet and the ConvNeXt are 1.64 to 2.91 points ahead of CLIP's on ImageNet.
# Their settings are not published; these are the ViT's.
# It has not been reproduced here.
base: paper/superclass-b16-1b
model: {image: "timm:resnet50"}
