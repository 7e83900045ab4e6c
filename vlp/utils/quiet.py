"""Keep another library's chatter out of vlp's output, without changing its settings for good."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """A context or decorator in which transformers logs only errors and draws no progress bar."""
    from huggingface_hub import utils as hub
    from transformers import logging

    with ExitStack() as undo:
        logger = logging.get_logger()
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if logging.is_progress_bar_enabled():
            if hub.are_progress_bars_disabled():  # transformers switches the hub's bars too.
                undo.callback(hub.disable_progress_bars)
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
