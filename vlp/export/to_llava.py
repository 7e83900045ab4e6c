"""A tower, a projector and a language model as transformers' LLaVA, with its processor."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image
from torch import Tensor

from vlp.data.images.picture import Picture
from vlp.export.as_timm import timm_form
from vlp.export.base import Export, Inexpressible, prefixed
from vlp.export.clip_classes import Built, clip_vision, image_processor
from vlp.inference import Model
from vlp.models.heads.llava import LlavaModel, patch_features
from vlp.models.network import Network
from vlp.text.chat import IMAGE, Chat

_QUESTION = "What is in this picture?"
_USAGE = f"""\
import transformers

model = transformers.LlavaForConditionalGeneration.from_pretrained(folder)
processor = transformers.AutoProcessor.from_pretrained(folder)
processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
question = [{{"type": "image"}}, {{"type": "text", "text": "{_QUESTION}"}}]
prompt = processor.apply_chat_template(
    [{{"role": "user", "content": question}}], add_generation_prompt=True
)
inputs = processor(images=images, text=[prompt] * len(images), return_tensors="pt")
answer_features = model(**inputs).logits[:, -1]  # or model.generate(**inputs)
"""
# Turns a message's parts into one text for the model's own template, and drops a start token that
# the tokenizer would add again.
_TEMPLATE = """\
{%- set flat = namespace(messages=[], text='') -%}
{%- for message in messages -%}
{%- set flat.text = message.content if message.content is string else '' -%}
{%- for part in ([] if message.content is string else message.content) -%}
{%- set flat.text = MARK + flat.text if part.type == 'image' else flat.text + part.text -%}
{%- endfor -%}
{%- set flat.messages = flat.messages + [{'role': message.role, 'content': flat.text}] -%}
{%- endfor -%}
{%- set messages = flat.messages -%}
{%- set written %}OWN{% endset -%}
{{- written[START | length:] if written.startswith(START) else written -}}
"""


def plan(network: Network) -> Export:
    """Plan the export of a LLaVA model as `LlavaForConditionalGeneration`."""
    assistant = network.assistant
    trunk = network.image.tower.trunk()
    assert assistant is not None
    if trunk is None or trunk.prefix > 1 or len(trunk.blocks) < 2:
        raise Inexpressible("its LLaVA needs a ViT of two blocks or more, with no registers")
    vision, tower = _vision(network)
    text, language = _language(assistant)
    strategy = "default" if trunk.prefix else "full"
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=assistant.chat.image,
        image_seq_length=network.image.cells,
        vision_feature_select_strategy=strategy,
    )

    def write(folder: Path) -> None:
        model = hf.LlavaForConditionalGeneration(config)
        model.model.vision_tower.load_state_dict(tower)
        model.model.language_model.load_state_dict(language["model"])
        model.lm_head.load_state_dict(language["head"])
        projector = model.model.multi_modal_projector
        projector.linear_1.load_state_dict(assistant.projector[0].state_dict())
        projector.linear_2.load_state_dict(assistant.projector[2].state_dict())
        chat = assistant.chat
        model.generation_config.update(eos_token_id=chat.ends, pad_token_id=chat.end)
        model.save_pretrained(folder)
        _processor(network, chat, vision.patch_size, strategy, trunk.prefix).save_pretrained(folder)

    return Export(
        "LlavaForConditionalGeneration",
        write,
        _USAGE,
        rounds_down=True,
        holds=("assistant",),
        expected=_first_logits,
    )


def _vision(network: Network) -> Built:
    spec = network.image.spec
    net = network.image.tower.net
    if spec.library == "hf":
        kind = net.config.model_type
        is_own_size = (
            kind in ("clip_vision_model", "siglip_vision_model")
            and net.config.image_size == spec.size
        )
        if kind == "dinov2" or is_own_size:
            return deepcopy(net.config), net.state_dict()
    else:
        form = timm_form(Network(network.image))
        form.args["global_pool"] = "token"  # LLaVA reads nothing after the blocks.
        if built := clip_vision(form):
            return built
    raise Inexpressible("its LLaVA takes CLIP's ViT or SigLIP's, at their own size, or DINOv2")


def _language(assistant: LlavaModel) -> tuple[Any, dict[str, dict[str, Tensor]]]:
    """Return the language model's config and weights, with a row added for the image token.

    That token's logit is the mean of the others, so it is never generated.
    """
    net = assistant.language
    config = deepcopy(net.config)
    head = net.get_output_embeddings()
    if head.bias is not None:
        raise Inexpressible("its LLaVA has no bias on the language model's logits")
    table = next(
        n for n, p in net.base_model.named_parameters() if p is net.get_input_embeddings().weight
    )
    weights = {"model": prefixed("", net.base_model.state_dict()), "head": head.state_dict()}
    if (new_rows := assistant.chat.image + 1 - config.vocab_size) > 0:
        config.vocab_size += new_rows
        for part, name in (("model", table), ("head", "weight")):
            rows = weights[part][name]
            weights[part][name] = torch.cat([rows, rows.mean(0).expand(new_rows, -1)])
    return config, weights


def _processor(network: Network, chat: Chat, patch: int, strategy: str, prefix: int) -> Any:
    assert network.assistant is not None
    template = _TEMPLATE.replace("MARK", json.dumps(f"{IMAGE}\n")).replace(
        "START", json.dumps(chat.start_text)
    )
    tokenizer = deepcopy(chat.inner)
    tokenizer.chat_template = template.replace("OWN", chat.template.removesuffix("\n"))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pixels = image_processor(network, hf.LlavaImageProcessorPil)
    if network.assistant.spec.pad:
        pixels.do_pad = True
        pixels.size = type(pixels.size)(shortest_edge=network.image.spec.size)
    return hf.LlavaProcessor(
        pixels,
        tokenizer,
        patch,
        strategy,
        tokenizer.chat_template,
        num_additional_image_tokens=prefix,
    )


def _first_logits(model: Model, images: list[Image.Image]) -> dict[str, Tensor]:
    assert model.network.assistant is not None
    view = model.conversations.view
    view = model.view if type(view) is type(model.view) else view  # It crops as the export does.
    pixels = torch.stack([view(Picture(image)) for image in images]).to(model.device)
    patches = patch_features(model.network.image, pixels)
    return {"answer": model.network.assistant.first_logits(patches, _QUESTION).cpu()}
