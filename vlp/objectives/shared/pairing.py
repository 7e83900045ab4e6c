"""Which pairs of a batch belong together, and which further captions are wrong on purpose."""

from dataclasses import replace

from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch, Inputs
from vlp.losses.contrastive import HardNegatives
from vlp.models.heads.contrastive import JointSpace
from vlp.objectives.base import Context
from vlp.utils import console

GROUPS_SINCE = 2  # A run of an earlier revision resumes with the loss that it began with.


class Pairing:
    """The groups and the hard negatives of a contrastive loss."""

    def __init__(self, joint: JointSpace, context: Context, has_groups: bool) -> None:
        self.joint = joint
        corpus = context.corpus
        has_groups &= context.revision >= GROUPS_SINCE
        self.group_field = distributed.on_leader(corpus.group_field) if has_groups else None
        # Under the softmax, equal captions already give the gradient that a shared target would.
        self.joins_captions = has_groups and (joint.spec.sigmoid or bool(self.group_field))
        self.has_negatives = corpus.settings.negatives_field is not None
        if self.has_negatives:
            distributed.on_leader(corpus.require_negatives)
            console.note(f"The captions in '{corpus.settings.negatives_field}' are hard negatives.")
        if self.group_field and not context.resumed:
            console.note(
                f"Samples with one '{self.group_field}' match each other's captions. "
                "objective.group_positives=false turns that off."
            )

    def added_to(self, inputs: Inputs) -> Inputs:
        """Return the inputs with each sample's group and hard negative, where they are used."""
        negatives = self.joint.spec.text_form() if self.has_negatives else None
        return replace(inputs, group_field=self.group_field, negatives=negatives)

    def features(self, batch: Batch) -> dict[str, Tensor]:
        """Return what the loss needs of each sample, beside its two vectors."""
        features = {}
        if self.joins_captions or self.has_negatives:
            features["caption_ids"] = batch.captions.fingerprints()
        if self.group_field:
            features["group_ids"] = batch.targets["group"]
        if batch.negatives:
            features["negatives"] = self.joint.text_vectors(batch.negatives)
            features["negative_ids"] = (
                batch.negatives.fingerprints() * batch.targets["has_negative"]
            )
        return features

    def groups(self, features: dict[str, Tensor]) -> list[Tensor]:
        """Return the numbers of which any equal one makes two samples match."""
        names = ["caption_ids"] * self.joins_captions + ["group_ids"] * bool(self.group_field)
        return [features[name] for name in names]

    def negatives(self, features: dict[str, Tensor]) -> HardNegatives | None:
        """Return the global batch's hard negatives, if the data has any."""
        if not self.has_negatives:
            return None
        return HardNegatives(
            features["negatives"], features["negative_ids"], features["caption_ids"]
        )
