"""``explain`` and its report: tables, JSON, readable graphs and a page."""

from mhc_compile.tools.report.explanation import explain
from mhc_compile.tools.report.result import Report

__all__ = ["Report", "explain"]
