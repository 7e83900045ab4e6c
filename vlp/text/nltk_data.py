"""nltk's corpora, which it does not install by itself."""

from typing import Any

from vlp.errors import InputError


def corpus(name: str) -> Any:
    """Return a loaded nltk corpus, or raise an `InputError` that says how to install it."""
    import nltk.corpus

    reader = getattr(nltk.corpus, name)
    try:
        reader.ensure_loaded()
    except LookupError as error:
        refused = "writable by other" in str(error)
        problem = (
            "may be changed by other accounts, so nltk refuses it" if refused else "is missing"
        )
        raise InputError(
            f"nltk's '{name}' data {problem}. Run: python -m nltk.downloader {'--force ' * refused}"
            f"{name}, or set NLTK_DATA to a folder that holds a private corpora/{name}."
        ) from error
    return reader
