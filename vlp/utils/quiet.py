"""Keep another library's chatter out of vlp's output, without changing its settings for good."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def is_error(record: logging.LogRecord) -> bool:
    """A filter for a logger whose library sets its level anew when it is imported."""
    return record.levelno >= logging.ERROR


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """A context or decorator in which transformers logs only errors and draws no progress bar."""
    from huggingface_hub import utils as hub
    from transformers import logging as its_logging

    with ExitStack() as undo:
        logger = its_logging.get_logger()
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        deepspeed = logging.getLogger("DeepSpeed")  # Saving a model imports it.
        if is_error not in deepspeed.filters:
            deepspeed.addFilter(is_error)
            undo.callback(deepspeed.removeFilter, is_error)
        if its_logging.is_progress_bar_enabled():
            if hub.are_progress_bars_disabled():  # transformers switches the hub's bars too.
                undo.callback(hub.disable_progress_bars)
            undo.callback(its_logging.enable_progress_bar)
            its_logging.disable_progress_bar()
        yield
