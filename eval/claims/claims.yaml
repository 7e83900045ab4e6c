# Each paper's claims. `here` names the gaps of an experiment that are above 0 if the claim holds.
# docs/claims.md says where the published figures come from.
SuperClass:
  - claim: A ViT learns better features than by CLIP
    published: Probe 85.0 against 83.9; 10-shot +1.6
    experiment: superclass
    here:
      "vit: probe": Linear probe
      "vit: 10-shot": 10-shot
      "vit, vlp's start: probe": Linear probe, with vlp's start of the head
  - claim: With LiT, it passes CLIP in zero-shot tasks
    published: 79.7? against 79.2
    experiment: superclass
    here:
      "vit: LiT": Retrieval, with LiT on both ViTs
      "vit, vlp's start: LiT": The same, with vlp's start of the head
  - claim: It also beats CLIP on ConvNets
    published: +1.6 to +2.9
    experiment: superclass
    here: {"convnet: probe": Linear probe, "convnet: LiT": Retrieval after LiT}
  - claim: The IDF helps
    published: Probe 76.0 against 75.6?; zero-shot 61.7 against 60.8?
    experiment: superclass
    here: {"idf: probe": Linear probe, "idf: LiT": Retrieval after LiT}
  - claim: Subwords beat whole words
    published: Over WordNet nouns, and only in large models
    experiment: superclass
    here: {"subwords: probe": "Linear probe, against all words", "subwords: LiT": Retrieval after LiT}
  - claim: The two losses may complement each other
    published: A remark, with no figure
    experiment: superclass
    here:
      "both over clip: probe": SuperCLIP less CLIP, by the probe
      "both over clip: LiT": The same after LiT
      "both over superclass: probe": SuperCLIP less SuperClass, by the probe
      "both over superclass: LiT": The same after LiT
  - {claim: The softmax beats four multi-label losses, published: "Probe 75.6? against 73.5? to 74.8?"}
  - {claim: Stop words are worth keeping, published: Probe 76.0 against 75.7}
  - {claim: Rewritten captions help it more than CLIP, published: Probe +1.9 against +1.2}
  - {claim: It scales with the model and the samples, published: "Probe from 76.0 to 85.0"}
  - {claim: It is cheaper than CLIP, published: "Half the memory, and over 20% faster"}
  - {claim: It is a better tower for LLaVA than DINOv2, published: A mean of 58.9 against 54.7}
DCL:
  - claim: It beats SimCLR
    published: CIFAR-10 kNN 86.1 against 82.2 at batch 32
    experiment: dcl
    here: {lead at 8: kNN at batch 8, lead at 32: At batch 32, lead at 256: At batch 256}
  - claim: Its lead grows as the batch shrinks
    published: CIFAR-10 kNN +3.9 at batch 32, and +1.2 at 512
    experiment: dcl
    here: {lead grows: The lead at 8 less that at 256}
  - claim: A small batch makes SimCLR's coupling factor smaller and less even
    published: A plot
    experiment: dcl
    here:
      factor shrinks: Its mean at 256 less that at 8
      factor varies: Its variation at 8 less that at 256
  - {claim: It lifts SimCLR on ImageNet, published: Probe 65.9 against 61.8}
  - {claim: It helps MoCo too, published: No figure is recorded here}
  - {claim: It beats alignment and uniformity, published: STL-10 probe 84.4 against 83.2}
OCL:
  - claim: T-SP beats the plain cosine
    published: Probe 77.9 against 61.3
    experiment: ocl
    here:
      code: Linear probe, with the code's kappa
      shape: The same, with the cosine at twice the temperature
      paper: With a kappa of 64 and a learned temperature
  - claim: It learns more separable features than MAE
    published: Probe 74.2 against 68.0
    experiment: ocl
    here: {over mae: "Linear probe, at equal FLOPs"}
  - {claim: It needs no projection head, published: Probe 77.4 against 76.7}
SlotMIM:
  - claim: Its slots are objects
    published: No figure is recorded here
    experiment: discovery
    here:
      SlotMIM, synthetic scenes, grid: Synthetic scenes, one seed, mIoU less the grid's
      SlotMIM, synthetic scenes, untrained: Less the untrained tower's
      SlotMIM, CamVid, grid: CamVid, less the grid's
      SlotMIM, CamVid, untrained: Less the untrained tower's
  - claim: So are those of SlotCon, which it builds on
    published: No figure is recorded here
    experiment: discovery
    here:
      SlotCon, synthetic scenes, grid: Synthetic scenes, one seed, mIoU less the grid's
      SlotCon, synthetic scenes, untrained: Less the untrained tower's
      SlotCon, CamVid, grid: CamVid, less the grid's
      SlotCon, CamVid, untrained: Less the untrained tower's
  - {claim: Few prototypes make them so, published: "1,024, against iBOT's 8,192"}
  - {claim: It transfers well from scenes, published: About 49 mIoU on ADE20K}
CG-SSL:
  - claim: Its concepts are objects or regions
    published: No figure is public
    experiment: discovery
    here:
      CG-SSL, synthetic scenes, grid: Synthetic scenes, one seed, mIoU less the grid's
      CG-SSL, synthetic scenes, untrained: Less the untrained tower's
      CG-SSL, CamVid, grid: CamVid, less the grid's
      CG-SSL, CamVid, untrained: Less the untrained tower's
  - {claim: It beats iBOT in segmentation and classification, published: No figure is public}
  - {claim: Slot Attention in place of cross-attention collapses, published: A remark}
