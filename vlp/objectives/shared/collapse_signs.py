"""The signs of collapse of the methods that assign images or patches to prototypes or concepts."""

from vlp.objectives.base import CollapseSign

PROTOTYPE_SIGNS = (
    CollapseSign("prototypes_in_use", "one prototype takes nearly everything", below=1.5),
    CollapseSign("teacher_entropy", "the teacher prefers no prototype", above=0.99),
)

CONCEPT_SIGNS = (
    CollapseSign("concepts_in_use", "one concept takes nearly every patch", below=1.2),
    CollapseSign("concept_cosine", "an image's concept tokens are all alike", above=0.99),
)

UNDECLARED_SIGNS = (*PROTOTYPE_SIGNS, *CONCEPT_SIGNS)
"""These apply to a figure whose name ends in theirs, unless the objective declares a sign for it.
Objectives that were written before `collapse_signs` existed rely on that."""
