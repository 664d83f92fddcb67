"""Whether the installation works on a device, how fast, and the search for better tiles."""

from mhc_compile.tools.check.installation import check
from mhc_compile.tools.check.result import Check

__all__ = ["Check", "check"]
