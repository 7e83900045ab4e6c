"""Show the scores, curves and pictures of some runs on one offline page. See `write_report`."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.report.report import ReportResult, write_report

__all__ = ["ReportResult", "write_report"]
__getattr__ = lazy_exports(__name__, ReportResult="report", write_report="report")
