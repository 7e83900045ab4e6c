"""The other side of a row: python peer.py trainer|dense|loader FOLDER [open_clip's flags]

FOLDER holds the model's config. This file imports nothing of vlp.
"""

import sys
from collections.abc import Iterator
from typing import Any

import open_clip
import torch
from dense_superclass import DenseSuperClass, adamw
from open_clip_train.data import get_wds_dataset
from open_clip_train.params import parse_args


def batches(args: Any) -> Iterator[dict[str, torch.Tensor]]:
    """From open_clip's loader, with its default crop and its tokenizer."""
    args.world_size = 1
    config = open_clip.get_model_config(args.model)
    transform = open_clip.image_transform(config["vision_cfg"]["image_size"], is_train=True)
    told = {"tokenizer": open_clip.get_tokenizer(args.model)}
    told["model_traits"] = open_clip.traits_from_config(config)
    loader = get_wds_dataset(args, transform, True, **told).dataloader
    for number, batch in enumerate(loader):
        yield batch
        if number % args.log_every_n_steps == 0:
            print("Train Epoch: 0", flush=True)


def dense(args: Any) -> None:
    model = DenseSuperClass(open_clip.get_model_config(args.model)["vision_cfg"]).to(args.device)
    optimizer = adamw(model, args.wd, lr=args.lr, betas=(args.beta1, args.beta2), eps=args.eps)
    forward = torch.compile(model) if args.torchcompile else model
    for step, batch in enumerate(batches(args)):
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(1, (step + 1) / args.warmup)
        with torch.autocast(args.device, torch.bfloat16, enabled=args.precision != "fp32"):
            loss = forward(
                *(batch[k].to(args.device, non_blocking=True) for k in ("image", "text"))
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.log_every_n_steps == 0:
            print(loss.item())


def main(role: str, folder: str, *flags: str) -> None:
    open_clip.add_model_config(folder)
    if role == "trainer":
        from open_clip_train.main import main as train

        train(list(flags))
    elif role == "dense":
        dense(parse_args(list(flags)))
    else:
        for _ in batches(parse_args(list(flags))):
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
