"""Write a model as a folder that ONNX Runtime, open_clip, timm or transformers loads."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.export.folder import KIND, RECORD_FILE, VERSION, check_folder
    from vlp.export.runner import FORMATS, ExportResult, export, planned

__all__ = [
    "FORMATS",
    "KIND",
    "RECORD_FILE",
    "VERSION",
    "ExportResult",
    "check_folder",
    "export",
    "planned",
]
__getattr__ = lazy_exports(
    __name__,
    **dict.fromkeys(("KIND", "RECORD_FILE", "VERSION", "check_folder"), "folder"),
    **dict.fromkeys(("FORMATS", "ExportResult", "export", "planned"), "runner"),
)
