"""A stage for a stock `webdataset` pipeline that adds SuperClass's labels to its samples."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from vlp.errors import InputError, abbreviated
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokens import TextForm
from vlp.utils import console, host

PADDING = -1


class SubwordBags:
    """A pipeline stage that adds the bag of a caption's distinct subword ids to each sample.

    Use it as `dataset.compose(SubwordBags())`, or as a stage of a `DataPipeline`. Put it after any
    `decode`, which accepts only bytes. It runs in the loader's workers, so the training process
    does not tokenise. A dict gets the key `output`, and a tuple gets one more item.

    A bag is an int64 tensor of ascending ids, padded with -1 to `context_length`, so that any
    collation can stack bags. After `batched`, where a sample holds a list of captions, the stage
    adds one such row for each. `SuperClassLoss` takes these rows in place of captions.

    Args:
        key: Where a sample holds its caption, as text or UTF-8 bytes: a dict's key, or a tuple's
            index.
        output: The key that a dict gets.
        tokenizer: This and the remaining arguments must be the same as `SuperClassLoss`'s.
        context_length: None cuts no caption and pads to the batch's longest bag, so the stage must
            then come after `batched`.

    Attributes:
        captions_cut: How many captions lost tokens to `context_length` in this process.
    """

    @host.library_call()
    def __init__(
        self,
        key: str | int = "txt",
        output: str = "bag",
        *,
        tokenizer: str = "clip",
        context_length: int | None = CONTEXT_LENGTH,
        stop_words: str | None = None,
        markers: bool = False,
    ) -> None:
        if context_length is not None and (type(context_length) is not int or context_length < 3):
            raise InputError(
                f"Bad value context_length={context_length}: it counts the start and end tokens, "
                "so it must be a whole number from 3 on, or None."
            )
        self.key = key
        self.output = output
        self.captions_cut = 0
        self._form = TextForm.bag(tokenizer, context_length, stop_words, markers)

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Yield a copy of each sample or batch, with its bags."""
        for sample in samples:
            bags = self._bags(self._captions(sample))
            yield sample | {self.output: bags} if isinstance(sample, dict) else (*sample, bags)

    def _captions(self, sample: Any) -> Any:
        try:
            return sample[self.key]
        except (KeyError, IndexError, TypeError) as error:
            keys = sample if isinstance(sample, dict) else range(len(sample))
            raise InputError(
                f"A sample has no caption at key={self.key!r}. Set key to one of: "
                f"{abbreviated(map(repr, keys), 10)}."
            ) from error

    def _bags(self, captions: Any) -> Tensor:
        is_batch = isinstance(captions, list | tuple)
        length = self._form.context_length
        if length is None and not is_batch:
            raise InputError(
                "With context_length=None, single bags have no common length. Put SubwordBags "
                "after `batched`."
            )
        bags = self._form([self._text(each) for each in (captions if is_batch else [captions])])
        if bags.cut and not self.captions_cut:
            console.warn(
                f"Captions are being cut to {length} tokens. context_length=None keeps every token."
            )
        self.captions_cut += bags.cut
        padded, _ = bags.padded(PADDING, length)
        return padded if is_batch else padded[0]

    def _text(self, caption: object) -> str:
        if isinstance(caption, bytes):
            return caption.decode("utf-8-sig", "replace")
        if not isinstance(caption, str):
            raise InputError(
                f"A sample holds a {type(caption).__name__} at key={self.key!r}, where a caption "
                "should be. Choose another key, or `map` the caption out of it first."
            )
        return caption
