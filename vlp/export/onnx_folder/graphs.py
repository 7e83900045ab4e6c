"""A network's parts as modules on plain tensors, and their translation to ONNX."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.errors import VlpError, first_line
from vlp.models.heads.contrastive import JointSpace
from vlp.models.heads.token_head import TokenHead
from vlp.models.heads.word_scorer import WordScorer
from vlp.models.network import Network
from vlp.models.text.encoder import TextEncoder
from vlp.models.text.pretrained import LibraryText
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokens import Tokens
from vlp.utils import host

_OPSET = 18
_LARGEST_FILE = 1.5e9  # Protobuf ends at 2 GB, so larger weights go into a file of their own.
_QUANTISED_BLOCK = 128


class ImageGraph(nn.Module):
    """From uint8 pixels to what `encode_images` gives, and to any head's vectors."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Map (batch, size, size, 3) pixels to one or two (batch, width) tensors."""
        joint, head = self.network.joint, self.network.head
        pooled, patches = self.network.image.encode(pixels)
        embeddings = joint.image_vectors(pooled) if joint else pooled
        if head is None:
            return (embeddings,)
        return embeddings, head.image_vectors(
            pooled if head.spec.reads == "pooled" else patches.mean(1)
        )


class TextGraph(nn.Module):
    """From padded ids to what `encode_texts` gives."""

    def __init__(self, joint: JointSpace) -> None:
        super().__init__()
        self.text = joint.text
        if isinstance(self.text, TextEncoder):  # ONNX has no sorted search, so this is a table.
            every_id = torch.arange(open_tokenizer(joint.spec.tokenizer).size)
            self.rows, self.known = self.text.vocabulary.rows(every_id)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Map (batch, length) ids, and a mask that is 1 before the padding, to unit vectors."""
        text = self.text
        if not isinstance(text, LibraryText):
            return F.normalize(text.encode_rows(self.rows[ids], self.known[ids], mask.sum(1)))
        ids = torch.where(mask > 0, ids, text.pad)
        # open_clip's towers size their causal masks in ways that do not export.
        if text.needs_full_rows or text.spec.library == "open_clip":
            missing = (0, text.context - ids.shape[1])
            ids, mask = F.pad(ids, missing, value=text.pad), F.pad(mask, missing)
        return F.normalize(text.text_projection(text.pooled_rows(ids, mask > 0)))


class HeadGraph(nn.Module):
    """From padded ids to a head's vectors of their bags, times `weight`."""

    table: Tensor
    rows: Tensor
    weights: Tensor

    def __init__(self, head: TokenHead, weight: float) -> None:
        super().__init__()
        form = head.spec.text_form()
        tokenizer = open_tokenizer(form.tokenizer)
        self.room = form.room
        self.markers = [*tokenizer.start, *tokenizer.end, tokenizer.pad] if form.markers else []
        # The one more id stands for a word that is not in a list of whole words.
        weights = F.pad(head.idf.weights() * (head.idf.frequency > 0), (0, 1))
        self.drops_unknown = form.tokenizer.kind == "words"
        ids = weights.nonzero()[:, 0]
        # Row 0 is the vector of an empty bag, and serves every id that has no weight.
        bags = Tokens.pack([[], *ids[:, None].tolist()])
        self.register_buffer("table", weight * head.text_vectors(bags))
        self.register_buffer("rows", (weights > 0).cumsum(0) * (weights > 0))
        self.register_buffer("weights", weights)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Map (batch, length) ids and their mask to the IDF-weighted mean of the distinct ids."""
        if self.drops_unknown:  # Those take no place in the context, so the tokenizer cannot cut.
            mask = mask * (ids < self.weights.shape[0] - 1)
            mask = mask * (mask.cumsum(1) <= (self.room or ids.shape[1]))
        if self.markers:
            added = ids.new_tensor(self.markers).expand(ids.shape[0], -1)
            # Only a caption that leaves room has the last marker, which is the padding.
            is_full = mask.sum(1, keepdim=True) == (self.room or -1)
            are_there = torch.cat([torch.ones_like(added[:, 1:]), (~is_full).long()], 1)
            ids, mask = torch.cat([ids, added], 1), torch.cat([mask, are_there], 1)
        places = torch.arange(ids.shape[1])
        is_earlier = (ids[:, :, None] == ids[:, None]) & (places[:, None] > places)
        is_first = (is_earlier * mask[:, None]).sum(2) == 0
        weights = self.weights[ids] * mask * is_first
        total = (self.table[self.rows[ids]] * weights[..., None]).sum(1)
        return total / weights.sum(1, keepdim=True).clamp_min(1e-12)


class TagGraph(nn.Module):
    """From a head's vectors of images to the probabilities of some words."""

    def __init__(self, head: TokenHead, words: Sequence[str]) -> None:
        super().__init__()
        self.scorer = WordScorer(head, words)
        self.calibration = self.scorer.calibration

    def forward(self, vectors: Tensor) -> Tensor:
        """Map (batch, width) vectors to (batch, words) probabilities."""
        return self.scorer.probabilities_of_vectors(vectors)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser log each step, and warn of libraries that vlp does not use."""
    with warnings.catch_warnings(action="ignore"):
        before = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            # Importing the quantiser would otherwise give the root logger a handler.
            with host.replaced(logging, "basicConfig", lambda **_: None):
                yield
        finally:
            logging.disable(before)


@torch.no_grad()
def write(
    graph: nn.Module, inputs: dict[str, Tensor], outputs: list[str], path: Path, axes: Sequence[str]
) -> None:
    """Trace a module on example inputs, and save it. `axes` names their axes that may vary."""
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                graph.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=tuple(dict(enumerate(axes)) for _ in inputs),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise VlpError(f"PyTorch cannot write {path.name}: {cause}. Try another format.") from error
    if any(isinstance(size, int) for size in program.model.graph.inputs[0].shape[: len(axes)]):
        raise VlpError(
            f"{path.name} would take only one {' and '.join(axes)}. In a tower of your own, write "
            "x.shape[0] in place of len(x)."
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    size = sum(each.nbytes for each in graph.state_dict().values())
    program.save(path, external_data=size > _LARGEST_FILE)


def quantise(path: Path) -> None:
    """Store a graph's matrices as int8, and multiply in int8, with a scale for each short block.

    One scale for a whole batch would lose a transformer's outliers, and tie its rows together.
    """
    with _quiet():
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(
            onnx.load(path),
            bits=8,
            block_size=_QUANTISED_BLOCK,
            is_symmetric=True,
            accuracy_level=4,
        )
        quantiser.process()
        apart = path.with_name(f"{path.name}.data")
        was_large = apart.exists()
        apart.unlink(missing_ok=True)
        quantiser.model.save_model_to_file(str(path), use_external_data_format=was_large)
