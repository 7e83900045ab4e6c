"""Build shards from people's files, and read them as a stream.

Start with `build_shards`. `ShardDataset` and `SubwordBags` feed a training loop of your own.
"""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.data.bags import SubwordBags
    from vlp.data.build.actions import (
        build_idf_table,
        build_word_vocabulary,
        index_shards,
        inspect_shards,
        verify_shards,
    )
    from vlp.data.build.build import build_shards
    from vlp.data.build.results import (
        BuildResult,
        IdfResult,
        IndexResult,
        InspectResult,
        VerifyResult,
        WordsResult,
    )
    from vlp.data.dataset import ShardDataset

__all__ = [
    "BuildResult",
    "IdfResult",
    "IndexResult",
    "InspectResult",
    "ShardDataset",
    "SubwordBags",
    "VerifyResult",
    "WordsResult",
    "build_idf_table",
    "build_shards",
    "build_word_vocabulary",
    "index_shards",
    "inspect_shards",
    "verify_shards",
]
__getattr__ = lazy_exports(
    __name__,
    BuildResult="build.results",
    IdfResult="build.results",
    IndexResult="build.results",
    InspectResult="build.results",
    ShardDataset="dataset",
    SubwordBags="bags",
    VerifyResult="build.results",
    WordsResult="build.results",
    build_idf_table="build.actions",
    build_shards="build.build",
    build_word_vocabulary="build.actions",
    index_shards="build.actions",
    inspect_shards="build.actions",
    verify_shards="build.actions",
)
