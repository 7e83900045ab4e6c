"""The cases and layouts of the contract suite, which every registered objective must pass.

An objective must give one result on any layout, by the true gradient, resume exactly, and leave a
model that opens. pytest-xdist gives a whole file to one worker, so the suite has several files.
"""

from pathlib import Path

from vlp.objectives import OBJECTIVES

BATCH = 13  # odd, so that ranks take uneven shares
STEPS = 12
# Attention's key bias has a gradient of 0, whose rounding a smaller eps would turn into steps.
ADAM_EPS = "optimizer.eps=1.0e-4"
EVERY_HOOK = "objective.name=tests.support.objectives:EveryHook"
PATCH_DROPOUT = "model.image.args.patch_dropout=0.5"
DROP_PATH = [
    "model.image=timm:vit_tiny_patch16_224",
    "model.image.args={depth: 3, embed_dim: 24, patch_size: 8, drop_path_rate: 0.5}",
    "model.image.args.patch_drop_rate=0.25",
]
BATCH_NORM = [
    "model.image=timm:resnet10t",
    "model.image.args={channels: [8, 8, 8, 8], stem_width: 8}",
    "optimizer.name=sgd",
]
# Their class token and positions belong to the whole tower, whose output a dense head ignores.
TIMM_VIT = [
    "init_from=null",
    *DROP_PATH[:1],
    "model.image.args={depth: 2, embed_dim: 24, patch_size: 8}",
]
TIMM_EVA = [
    "init_from=null",
    "model.image=timm:eva02_tiny_patch14_224",
    "model.image.args={depth: 2, embed_dim: 24, patch_size: 16}",
]
MUON = ["optimizer.name=muon", "objective.prior_bias=true"]
# A head over every token is ten times the rest of a tiny model, and `superclip` has one.
SMALL_HEAD = "objective.vocabulary=seen"
RELATED = ["data.train={related}", "data.negatives_field=wrong", "objective.vocabulary=seen"]
# Registered objectives with other options, and one whose ranks reach different parameters.
VARIANTS = {
    "two-way": ["tiny/superclass", "objective.loss=two_way", "objective.vocabulary=seen"],
    "moco-dcl": ["tiny/moco", "objective.decoupled=true", "objective.queue=50"],
    "ocl-groups": [
        "tiny/ocl",
        "objective={group: 5, head_layers: 2, activation: gelu, learn_temperature: true, kappa: 4}",
    ],
    "routed": ["tiny/dcl", "objective.name=tests.support.objectives:Routed"],
    "sinkhorn": ["tiny/slotmim", "objective.balance=sinkhorn", "objective.frozen_prototypes=0"],
    # Its teacher is stored, in fixed crops that the student sees too.
    "taught-words": ["tiny/superclass", "objective.teacher={head}", "objective.distil.views=1"],
    # Its teacher is live, and is a pair that teaches in all three forms.
    "taught-pairs": [
        "tiny/superclip",
        "objective.teacher={lit}",
        "objective.distil={views: fresh, words: 0.5, top_words: 4}",
    ],
    # A build with a group column and a column of wrong captions gives these two their shards.
    "groups": ["tiny/clip", *RELATED],
    "groups-sigmoid": ["tiny/siglip", *RELATED],
    "selection": ["tiny/lit", "data.selection={selection}"],
    "lora": ["tiny/clip", "init_from={lit}", "objective={lora_rank: 2, text_lora_rank: 2}"],
    # Its towers are transformers', so peft adapts them, after blocks whose output is cached.
    "adapted": [
        "tiny/siglip",
        "init_from={siglip}",
        "model.image={size: null, pooling: null}",
        "objective={unlocked_groups: 2, unlocked_text_groups: 2, cached_views: 1}",
        "objective={lora_rank: 2, layer_decay: 0.5}",
    ],
    "all-phases": [
        "tiny/cgssl",
        "objective={phases: [0, 0], frozen_prototypes: 0, slot_attention: true}",
        "model.image.args.drop_path_rate=0.5",
    ],
}
CASES = (
    {name: [f"tiny/{name}"] for name in OBJECTIVES}
    | VARIANTS
    | {
        # Its loss is a sum, so the rounding in a gradient of 0 is larger than the others'.
        "barlow": ["tiny/barlow", "optimizer.eps=1.0e-3"],
        "every-hook": ["tiny/superclass", EVERY_HOOK, "optimizer.clip_norm=0.7"],
        "skips": ["tiny/superclass", EVERY_HOOK, "objective.poisoned_steps=[1,5]"],
        "drop-path": ["tiny/superclass", *DROP_PATH],
        "lars": ["tiny/superclass", "optimizer.name=lars", "optimizer.lr=2", PATCH_DROPOUT],
        "batch-norm": ["tiny/superclass", *BATCH_NORM],
        "slotcon-batch-norm": ["tiny/slotcon", "objective.batch_norm=true", "optimizer.name=sgd"],
        "fast": ["tiny/superclass", *MUON, "train.first_sizes=[[0.3,16],[0.6,24]]"],
        "upernet-batch-norm": [
            "tiny/upernet",
            "objective={batch_norm: true, balance: 1}",
            "optimizer.name=sgd",
        ],
        "upernet-timm": ["tiny/upernet", *TIMM_VIT],
        "maskrcnn-eva": ["tiny/maskrcnn", *TIMM_EVA],
        "fresh-crops": ["tiny/lit", "objective.fresh_crops=true", "optimizer.clip_norm=0.1"],
    }
)
# dino has a teacher and clips each tensor, and simclr's recipe has LARS.
ZERO_CASES = ["superclass", "lit", "every-hook", "skips", "dino", "simclr"]
TRANSFER = ["finetune", "upernet", "maskrcnn", "llava"]
# BatchNorm sees each micro-batch by itself.
WHOLE_BATCH = ["batch-norm", "slotcon-batch-norm", "upernet-batch-norm"]
# Rounding can reorder two proposals, and the run then trains on other regions.
EQUAL_AT_FIRST = ["maskrcnn", "maskrcnn-eva"]
ZERO3_ONLY = ["upernet-timm", "maskrcnn-eva"]
ANY_SPLIT = [case for case in CASES if case not in WHOLE_BATCH + ZERO3_ONLY]
RECOMPUTE = "train.activation_checkpointing=true"
# By default ZeRO-3 keeps small parameters whole, and a tiny model has no others.
SPLIT_ALL = f"engine.deepspeed={Path(__file__).with_name('split_every_parameter.json')}"
# Several ranks overlap by default, on a CPU as on a GPU. This file also makes the buckets many.
MANY_BUCKETS = f"engine.deepspeed={Path(__file__).with_name('many_buckets.json')}"
OVERLAP_CASES = [*ZERO_CASES, "routed"]

# A layout's name -> its ranks, overrides and cases. Each group has a test file of its own.
ONE_RANK_LAYOUTS = {
    "plain-torch": (1, ["engine.name=torch", "train.micro_batch_size=5"], ANY_SPLIT),
    "workers": (
        1,
        ["data.workers=2", "train.micro_batch_size=auto"],
        ["superclass", "lit", "cgssl", "frozen_pair"],
    ),
    "one-rank-zero3": (1, ["engine.zero_stage=3", "train.micro_batch_size=7"], ZERO_CASES),
}
TWO_RANK_LAYOUTS = {
    "two-ranks": (2, [RECOMPUTE], [*WHOLE_BATCH, "lit", "drop-path", "all-phases"]),
    "accumulation": (2, ["train.micro_batch_size=3", "data.workers=1"], ANY_SPLIT),
}
ZERO_LAYOUTS = {
    "zero0": (2, ["engine.zero_stage=0", "train.micro_batch_size=4"], ["lit", "routed"]),
    "zero1": (2, ["engine.zero_stage=1", "train.micro_batch_size=4", MANY_BUCKETS], OVERLAP_CASES),
    "zero2": (
        2,
        ["engine.zero_stage=2", "train.micro_batch_size=3", RECOMPUTE, MANY_BUCKETS],
        [*OVERLAP_CASES, "cgssl", "maskrcnn", "llava", "taught-words"],
    ),
    "zero3": (2, ["engine.zero_stage=3", "train.micro_batch_size=4"], ZERO_CASES),
    "zero3-split-recompute": (
        2,
        ["engine.zero_stage=3", SPLIT_ALL, RECOMPUTE],
        [
            *ZERO_CASES,
            *WHOLE_BATCH,
            "all-phases",
            "mae",
            "ocl-groups",
            "linear_probe",
            "frozen_pair",
            "taught-pairs",
            "lora",
            "adapted",
            *TRANSFER,
            *ZERO3_ONLY,
        ],
    ),
    "one-at-a-time": (
        2,
        ["engine.zero_stage=2", "train.micro_batch_size=1"],
        ["lit", "every-hook", "sinkhorn", "linear_probe", "taught-pairs"],
    ),
}
LAYOUTS = ONE_RANK_LAYOUTS | TWO_RANK_LAYOUTS | ZERO_LAYOUTS
# Nearly all their time goes to collectives, so they stop early.
SHORT_LAYOUTS = ("zero3-split-recompute", "one-at-a-time", "two-ranks")
EARLY_STOP = 4
# With SGD and no decay, the momentum after one step is the gradient itself.
FIRST_STEP = ["train.steps=1", "optimizer={name: sgd, lr: 0.1, weight_decay: 0}"]
GRADIENT_LAYOUTS = ("accumulation", "zero0", "zero1", "zero2", "zero3")
WITH_TEACHER = [
    "moco",
    "mocov3",
    "byol",
    "dino",
    "ibot",
    "slotcon",
    "slotmim",
    "cgssl",
    "all-phases",
]


def gradient_cases(layout):
    return [case for case in LAYOUTS[layout][2] if case in OBJECTIVES or case in VARIANTS]


def layout_cases(layouts):
    return [(name, case) for name, (*_, cases) in layouts.items() for case in cases]


def gradient_pairs(layouts):
    names = [name for name in layouts if name in GRADIENT_LAYOUTS]
    return [(name, case) for name in names for case in gradient_cases(name)]


def teacher_pairs(layouts):
    return [(name, case) for name, case in gradient_pairs(layouts) if case in WITH_TEACHER]
