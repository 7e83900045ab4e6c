"""What sharing features saves, and the memory of retrieval and kNN at full size."""

import os
import subprocess
import sys
import tempfile

import torch
from measure import Row, Settings, in_new_process, megabytes, reset_peak, seconds

from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.tasks import knn, retrieval

WIDTH, BUDGET = 768, 500


def probes(settings: Settings) -> list[Row]:
    """Each is a command of its own, with an empty cache before the first."""
    cifar = settings.needs("cifar10")
    sizes = ["--limit", "500", "--train-limit", "1500"]
    sizes = ["--limit", "50", "--train-limit", "200"] if settings.quick else sizes
    data = ["hf:facebook/dinov2-small", f"{cifar}/test", "--train", f"{cifar}/train", *sizes]
    with tempfile.TemporaryDirectory() as cache:

        def timed(task: str, *flags: str) -> float:
            command = [sys.executable, "-m", "vlp", "eval", task, *data, *flags]
            environment = os.environ | {"VLP_CACHE": cache}
            return seconds(
                lambda: subprocess.run(command, check=True, capture_output=True, env=environment)
            )

        alone = timed("knn")
        rest = timed("linear") + sum(timed("fewshot", "--shots", n) for n in ("1", "5", "10"))
    return [Row("probes", "knn alone", "s", alone + rest, alone)]


def _retrieve(images: int, captions: int) -> float:
    scores = Scores(torch.randn(images, WIDTH), torch.randn(captions, WIDTH))
    before, owners = reset_peak(), torch.arange(captions) * images // captions
    found = retrieval.ranks(scores, owners, torch.arange(captions), torch.arange(images))
    retrieval.recalls(found, owners.numpy())
    return megabytes("VmHWM") - before


def _vote(bank_size: int, queries: int) -> float:
    bank, test = torch.randn(bank_size, WIDTH), torch.randn(queries, WIDTH)
    labels, before = torch.arange(bank_size) % 1000, reset_peak()
    knn.votes(bank, labels, 1000, test)
    return megabytes("VmHWM") - before


def retrieval_memory(_: Settings) -> list[Row]:
    return [
        Row("retrieval_memory", "the budget", "MB", in_new_process(_retrieve, 5000, 25_000), BUDGET)
    ]


def knn_memory(settings: Settings) -> list[Row]:
    peak = in_new_process(_vote, 500_000, 256 if settings.quick else 2048)
    return [Row("knn_memory", "the budget", "MB", peak, BUDGET)]


ROWS = {"probes": probes, "retrieval_memory": retrieval_memory, "knn_memory": knn_memory}
