"""Balanced yes/no questions about objects, made from captions by a rule.

The answer is yes if two of a photo's captions name the object, and no if none does. Each object
gets as many of one answer as of the other, so a question without its image scores 50%.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vlp.text import words

OBJECTS = {
    "a dog": "dog dogs puppy puppies",
    "a child": "child children kid kids boy boys girl girls toddler baby",
    "a man": "man men guy guys",
    "a woman": "woman women lady ladies",
    "a ball": "ball balls football basketball baseball",
    "a bicycle": "bicycle bicycles bike bikes biker cyclist bicyclist",
    "water": "water ocean sea lake river pool wave waves surf stream",
    "snow": "snow snowy ski skis skier snowboard snowboarder",
    "grass": "grass grassy field lawn",
    "a street": "street road sidewalk",
}
_LEAST_CAPTIONS = 2
_MOST_TURNS = 6


class Question(NamedTuple):
    """A question about one photo."""

    image: str
    question: str
    answer: str


def questions(captions: Mapping[str, Sequence[str]], most: int) -> list[Question]:
    """Ask about each object up to `most` times with either answer. `captions` is by image."""
    generator, asked = random.Random(0), []
    bags = {image: [{*words.split(text)} for text in texts] for image, texts in captions.items()}
    for thing, names in OBJECTS.items():
        named = {*names.split()}
        uses = {image: sum(bool(named & bag) for bag in own) for image, own in sorted(bags.items())}
        photos = {
            "yes": [image for image, count in uses.items() if count >= _LEAST_CAPTIONS],
            "no": [image for image, count in uses.items() if not count],
        }
        count = min(most, *map(len, photos.values()))
        for answer, images in photos.items():
            chosen = generator.sample(images, count)
            asked += [Question(image, f"Is there {thing}?", answer) for image in chosen]
    generator.shuffle(asked)
    return asked


def with_other_images(asked: Sequence[Question]) -> list[Question]:
    """Give each of some shuffled questions the photo of the one before it."""
    return [each._replace(image=asked[n - 1].image) for n, each in enumerate(asked)]


def conversations(asked: Sequence[Question]) -> list[dict[str, Any]]:
    """Join each photo's questions into conversations, in LLaVA's form."""
    by_image: dict[str, list[dict[str, str]]] = defaultdict(list)
    for image, question, answer in asked:
        by_image[image] += [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return [
        {"image": image, "conversations": turns[start : start + 2 * _MOST_TURNS]}
        for image, turns in by_image.items()
        for start in range(0, len(turns), 2 * _MOST_TURNS)
    ]
