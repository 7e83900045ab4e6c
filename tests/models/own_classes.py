"""Towers, a head and objectives as a user would write them."""

import torch
from torch import nn
from torch.nn import Linear  # noqa: F401

from vlp.objectives.base import ObjectiveSettings, Output, Term
from vlp.objectives.shared.image_only import ImageOnly, crop


class Map(nn.Module):
    image_size = 16
    image_mean = (0.5, 0.4, 0.3)
    image_std = (0.2, 0.3, 0.4)

    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 4, 4), nn.GroupNorm(2, width), nn.GELU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, images):
        return self.layers(images)


class Vector(Map):
    def forward(self, images):
        return self.layers(images).view(len(images), -1)


class Tokens(Map):
    num_prefix_tokens = 1

    def forward(self, images):
        return self.layers(images).flatten(2).mT


class Pair(Map):
    def forward(self, images):
        return self.layers(images), None


class Brightness(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.z_first = nn.Linear(width, 4)
        self.a_second = nn.Sequential(nn.Linear(4, 1))

    def forward(self, features):
        return self.a_second(self.z_first(features).tanh())[:, 0]


class Regression(ImageOnly):
    Settings = ObjectiveSettings
    views = (crop(0.5),)

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.network.add_head("brightness", Brightness, width=self.network.image.width)

    def forward(self, batch):
        predicted = self.network.brightness(self.network.image(batch.views[0]))
        errors = predicted - batch.views[0].float().mean((1, 2, 3)) / 255
        return Output({"brightness": Term(errors.square().sum(), len(errors))}, {}, {})


class ChangedHead(Regression):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.network.brightness.register_buffer("added_later", torch.zeros(1))


class AssignedHead(Regression):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.network.extra = nn.Linear(2, 2)
