# Zero-shot classification and retrieval on the 33 of DataComp's 38 tasks that use standard metrics.
#   vlp suite datacomp --out DIR data=FOLDER model=RUN
# FOLDER holds what DataComp's download_evalsets.py wrote, which is in CLIP_benchmark's layout, and
# the hub's clip-benchmark/wds_flickr30k and wds_mscoco_captions. It has never been run on them.
# Left out are WinoGAViL (Jaccard), iWildCam (macro F1), and FMoW, Dollar Street and GeoDE (the worst
# group's accuracy), so there is no mean to compare with DataComp's. It averages retrieval's two R@1.
models:
  yours: "{model}"
data:
  ImageNet: {data: "{data}/wds_imagenet1k_test", tasks: [zeroshot]}
  ImageNet-Sketch: {data: "{data}/wds_imagenet_sketch_test", tasks: [zeroshot]}
  ImageNet-V2: {data: "{data}/wds_imagenetv2_test", tasks: [zeroshot]}
  ImageNet-A: {data: "{data}/wds_imagenet-a_test", tasks: [zeroshot]}
  ImageNet-O: {data: "{data}/wds_imagenet-o_test", tasks: [zeroshot]}
  ImageNet-R: {data: "{data}/wds_imagenet-r_test", tasks: [zeroshot]}
  ObjectNet: {data: "{data}/wds_objectnet_test", tasks: [zeroshot]}
  Caltech-101:
    data: "{data}/wds_vtab-caltech101_test"
    tasks: [{task: zeroshot, metrics: [mean_per_class_recall]}]
  CIFAR-10: {data: "{data}/wds_cifar10_test", tasks: [zeroshot]}
  CIFAR-100: {data: "{data}/wds_vtab-cifar100_test", tasks: [zeroshot]}
  CLEVR Counts: {data: "{data}/wds_vtab-clevr_count_all_test", tasks: [zeroshot]}
  CLEVR Distance: {data: "{data}/wds_vtab-clevr_closest_object_distance_test", tasks: [zeroshot]}
  Country211: {data: "{data}/wds_country211_test", tasks: [zeroshot]}
  DTD: {data: "{data}/wds_vtab-dtd_test", tasks: [zeroshot]}
  EuroSAT: {data: "{data}/wds_vtab-eurosat_test", tasks: [zeroshot]}
  Aircraft:
    data: "{data}/wds_fgvc_aircraft_test"
    tasks: [{task: zeroshot, metrics: [mean_per_class_recall]}]
  Food-101: {data: "{data}/wds_food101_test", tasks: [zeroshot]}
  GTSRB: {data: "{data}/wds_gtsrb_test", tasks: [zeroshot]}
  KITTI Distance: {data: "{data}/wds_vtab-kitti_closest_vehicle_distance_test", tasks: [zeroshot]}
  MNIST: {data: "{data}/wds_mnist_test", tasks: [zeroshot]}
  Flowers:
    data: "{data}/wds_vtab-flowers_test"
    tasks: [{task: zeroshot, metrics: [mean_per_class_recall]}]
  Pets:
    data: "{data}/wds_vtab-pets_test"
    tasks: [{task: zeroshot, metrics: [mean_per_class_recall]}]
  VOC 2007: {data: "{data}/wds_voc2007_test", tasks: [zeroshot]}
  PatchCamelyon: {data: "{data}/wds_vtab-pcam_test", tasks: [zeroshot]}
  Rendered SST2: {data: "{data}/wds_renderedsst2_test", tasks: [zeroshot]}
  RESISC45: {data: "{data}/wds_vtab-resisc45_test", tasks: [zeroshot]}
  Cars: {data: "{data}/wds_cars_test", tasks: [zeroshot]}
  STL-10: {data: "{data}/wds_stl10_test", tasks: [zeroshot]}
  SUN397: {data: "{data}/wds_sun397_test", tasks: [zeroshot]}
  SVHN: {data: "{data}/wds_vtab-svhn_test", tasks: [zeroshot]}
  Camelyon17: {data: "{data}/wds_wilds-camelyon17_test", tasks: [zeroshot]}
  Flickr30k:
    data: "{data}/wds_flickr30k"
    tasks: [{task: retrieval, metrics: [text_to_image_r1, image_to_text_r1]}]
  COCO:
    data: "{data}/wds_mscoco_captions"
    tasks: [{task: retrieval, metrics: [text_to_image_r1, image_to_text_r1]}]
