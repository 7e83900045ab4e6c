"""Export ONNX graphs of any tower, pair or head, with a script that runs them without PyTorch."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vlp.data.views import CentreView
from vlp.export.base import Export, Inexpressible
from vlp.export.onnx_folder import graphs, tokenizer_file
from vlp.inference import Model
from vlp.models.heads.word_scorer import token_words
from vlp.models.network import Network
from vlp.text.tokens import TextForm
from vlp.tools.tagger import Tagger
from vlp.utils import files
from vlp.utils.extras import imported

KIND, VERSION = "vlp-onnx", 1
_SCRIPT = Path(graphs.__file__).with_name("encode.py")
_TEXTS = ("“Crème BRÛLÉE” &amp; Äpfel 🍎, ＸＬ ﬁzz", "it's 1,5l\tred_star ΟΔΟΣ 牛奶", "")
_USAGE = """\
import runpy

encode = runpy.run_path(f"{folder}/encode.py")
image_features = encode["encode_images"](images)
"""
_TEXT_USAGE = 'text_features = encode["encode_texts"](texts)\n'
_HEAD_USAGE = """\
image_vectors = encode["image_vectors"](images)
text_vectors = encode["text_vectors"](texts)
scores = image_vectors @ text_vectors.T
"""
_TAG_USAGE = 'tags = encode["tag"](images)  # One column for each of encode["SETTINGS"]["words"].\n'


def check_installed() -> None:
    """Refuse to begin without the libraries that write and run ONNX."""
    for library in ("onnx", "onnxscript", "onnxruntime"):
        imported(library, "An ONNX export", "onnx")


def plan(network: Network, name: str = "") -> Export:
    """Plan the export of a network. If `name` is its run, a head tags that run's caption words."""
    folder = _Folder(network, name)
    usage = _USAGE + _TEXT_USAGE * ("text" in folder.forms) + _HEAD_USAGE * ("head" in folder.forms)
    known = token_words(network.head)[:50] if "head" in folder.forms and network.head else []
    return Export(
        "encode.py",
        folder.write,
        usage + _TAG_USAGE * folder.has_tags,
        rounds_down=network.image.spec.crop_rounds_down,
        lacks=folder.lacks,
        holds=("head",) if network.head else (),
        expected=folder.expected,
        texts=(*_TEXTS, " ".join(known[::2]), " ".join(known[1::3] * 2)),
        quantise=folder.quantise,
    )


class _Folder:
    """The files of one network's export. Its `forms` are the tokenizers, by their graphs' names."""

    def __init__(self, network: Network, name: str) -> None:
        self.network, self.name = network, name
        self.forms: dict[str, TextForm] = {}
        self.lacks: tuple[str, ...] = ()
        self.words: list[str] = []
        joint, head = network.joint, network.head
        self.has_tags = bool(head and token_words(head))
        self.head_weight = 1.0 if joint is None else joint.head_weight
        if joint:
            tokenizer_file.check(form := joint.spec.text_form())
            self.forms["text"] = form
        if head and self.head_weight is not None:
            try:
                tokenizer_file.check(form := head.spec.text_form())
                self.forms["head"] = form
            except Inexpressible:
                self.lacks = ("the head's scores of sentences",)

    def write(self, folder: Path) -> None:
        network = self.network
        joint, head, size = network.joint, network.head, network.image.spec.size
        pixels = torch.zeros(2, size, size, 3, dtype=torch.uint8)
        outputs = ["embeddings", "head_vectors"][: 1 + bool(head)]
        image = graphs.ImageGraph(network)
        graphs.write(image, {"pixels": pixels}, outputs, folder / "image.onnx", ["batch"])
        if head and self.has_tags:
            model = Model(network, torch.device("cpu"), self.name)
            self.words = Tagger(model, function_words=True).words
            inputs = {"head_vectors": image(pixels)[1]}
            tags = graphs.TagGraph(head, self.words)
            graphs.write(tags, inputs, ["probabilities"], folder / "tags.onnx", ["batch"])
        settings: dict[str, Any] = asdict(CentreView.of(network.image.spec))
        if joint:
            scale, bias = joint.temperature()
            settings |= {
                "logit_scale": scale.item(),
                "logit_bias": 0 if bias is None else bias.item(),
            }
        settings["text_graphs"] = {name: self._write_text(name, folder) for name in self.forms}
        repairs = any(each["repairs"] for each in settings["text_graphs"].values())
        settings |= {"words": self.words, "repairs": tokenizer_file.repairs() if repairs else {}}
        files.write_json(folder / "settings.json", KIND, VERSION, settings)
        shutil.copyfile(_SCRIPT, folder / _SCRIPT.name)

    def _write_text(self, name: str, folder: Path) -> dict[str, Any]:
        """Write a text graph and its tokenizer, and return their entry in the settings."""
        form, joint, head = self.forms[name], self.network.joint, self.network.head
        graph: torch.nn.Module
        if name == "text" and joint:
            graph = graphs.TextGraph(joint)
        else:
            assert head is not None and self.head_weight is not None
            graph = graphs.HeadGraph(head, float(self.head_weight))
        # A mask with no padding would let a library leave the masking out of the graph.
        mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
        inputs = {"ids": torch.zeros_like(mask), "mask": mask}
        graphs.write(graph, inputs, ["vectors"], folder / f"{name}.onnx", ["batch", "length"])
        file = "head-tokenizer.json" if name == "head" and joint else "tokenizer.json"
        (tokenizer := tokenizer_file.build(form)).save(str(folder / file), pretty=False)
        limit = (tokenizer.truncation or {}).get("max_length")
        return {"tokenizer": file, "limit": limit, "repairs": tokenizer_file.needs_repairs(form)}

    def quantise(self, folder: Path) -> None:
        """Turn the two towers to int8. The head's graphs hold no large product."""
        for name in ("image", "text"):
            if (path := folder / f"{name}.onnx").exists():
                graphs.quantise(path)

    def expected(self, model: Model, images: list[Image.Image]) -> dict[str, Tensor]:
        features = model.image_features(images)
        expected = {"image": model.embeddings(features) if self.network.joint else features}
        if "head" in self.forms:
            expected["image_vectors"] = model.image_vectors(features)
        return expected | ({"tags": model.tag(images, self.words)} if self.words else {})
