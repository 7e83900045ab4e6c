"""Put a trained model to work: `embed`, `search`, `tag`, `audit` and `filter_shards`."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.tools.auditing import AuditResult, audit
    from vlp.tools.cache import CacheResult, inspect_cache, prune_cache
    from vlp.tools.embedding import EmbedResult, embed
    from vlp.tools.filtering import FilterResult, filter_shards
    from vlp.tools.hits import SearchResult, SearchResults
    from vlp.tools.index import Index, open_index
    from vlp.tools.scan import ScanOptions
    from vlp.tools.searching import SearchOptions, search, search_many
    from vlp.tools.tagging import TagResult, tag

__all__ = [
    "AuditResult",
    "CacheResult",
    "EmbedResult",
    "FilterResult",
    "Index",
    "ScanOptions",
    "SearchOptions",
    "SearchResult",
    "SearchResults",
    "TagResult",
    "audit",
    "embed",
    "filter_shards",
    "inspect_cache",
    "open_index",
    "prune_cache",
    "search",
    "search_many",
    "tag",
]
__getattr__ = lazy_exports(
    __name__,
    AuditResult="auditing",
    audit="auditing",
    CacheResult="cache",
    inspect_cache="cache",
    prune_cache="cache",
    EmbedResult="embedding",
    FilterResult="filtering",
    ScanOptions="scan",
    SearchOptions="searching",
    SearchResult="hits",
    SearchResults="hits",
    Index="index",
    open_index="index",
    TagResult="tagging",
    embed="embedding",
    filter_shards="filtering",
    search="searching",
    search_many="searching",
    tag="tagging",
)
