"""What a caption is, going by its text alone: junk of some kind, and the script that it is in."""

from collections import Counter

import regex

_IMAGE_ENDING = r"\.(?:jpe?g|png|gif|webp|bmp|tiff?|heic|avif|svg)"
_HASH = r"^(?=.*\d)[-0-9a-f]{16,}$"
_CAMERAS = "img|image|dscn?|dscf|dcim|pxl|gopr|pict?|photo|screen ?shot|whatsapp image|scan"
_PLACEHOLDERS = """
    (?:an?\\ |the\\ |product\\ |default\\ |stock\\ |profile\\ |featured\\ )?
    (?:image|img|photo|picture|pic|thumbnail|preview|logo|icon|banner|placeholder|avatar|slide)
    (?:\\ \\d+(?:\\ of\\ \\d+)?)?
    |untitled(?:\\ \\d+)?|n/?a|none|null|nan|undefined|unknown|alt(?:\\ text)?|caption|loading|test
    |object\\ Object|\\w+\\ (?:digital\\ camera|dsc)
    |no\\ (?:caption|description|title|image|photo|alt\\ text)(?:\\ (?:available|provided))?
"""
_NOTICES = """
    click\\ (?:here|to|for)|all\\ rights\\ reserved|lorem\\ ipsum|add\\ to\\ (?:cart|basket)
    |(?:image|photo|picture)\\ (?:is\\ )?(?:not\\ (?:available|found)|unavailable|coming\\ soon)
    |no\\ (?:photo\\ description|automatic\\ alt\\ text)|enable\\ javascript|(?:buy|shop)\\ now
    |sign\\ up\\ for\\ our|subscribe\\ to\\ our|royalty.free|image\\ may\\ contain
"""
_IS_SHORT = r"^(?=(?:\s*+\S++){1,8}$)"  # A longer caption may say something beside its notice.
_PATTERNS = {
    "url": r"(?:https?://|www\.)\S|^\S+\.(?:com|net|org)(?:/\S*)?$",
    "markup": r"</?[a-z][a-z0-9]*(?:\s[^<>]*)?/?>|&(?:nbsp|lt|gt|#\d+);|\{\{.*\}\}|\[/[a-z]+\]",
    "file-name": rf"{_IMAGE_ENDING}$|^(?:{_CAMERAS})[-_ ]?\d{{3}}[-_ .:\dat]*(?:[ap]m)?$|{_HASH}",
}
_JUNK = {kind: regex.compile(pattern, regex.IGNORECASE) for kind, pattern in _PATTERNS.items()}
_JUNK["boilerplate"] = regex.compile(
    rf"^\W*(?:{_PLACEHOLDERS})\W*$|{_IS_SHORT}.*?(?<!\w)(?:{_NOTICES})(?!\w)"
    rf"|^(?:©|copyright\ )|^\P{{L}}*$",
    regex.IGNORECASE | regex.VERBOSE,
)
JUNK_KINDS = tuple(_JUNK)

# Japanese mixes three scripts, and any kana tells it from Chinese.
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_NAMED = (
    *("Latin", "Cyrillic", "Greek", "Arabic", "Hebrew", "Han", "Hangul", "Thai", "Devanagari"),
    *("Bengali", "Tamil", "Telugu", "Armenian", "Georgian"),
)
_LETTERS = regex.compile("|".join([*(rf"(?P<{n}>\p{{{n}}})" for n in _NAMED), r"(?P<Other>\p{L})"]))
SCRIPTS = (*_NAMED, "Japanese", "Other")


def junk_kind(caption: str) -> str | None:
    """Return which of `JUNK_KINDS` a caption is, or None. Boilerplate is English."""
    text = caption.strip()
    return next((kind for kind, pattern in _JUNK.items() if pattern.search(text)), None)


def script_of(caption: str) -> str:
    """Return which of `SCRIPTS` most of a caption's letters are in."""
    if caption.isascii():
        return "Latin"
    if _KANA.search(caption):
        return "Japanese"
    counts = Counter(match.lastgroup for match in _LETTERS.finditer(caption))
    return str(counts.most_common(1)[0][0]) if counts else "Other"
