"""Shows what the backend makes of a model, and simulates a step of it."""

from yafsdp_compile.report.explaining import explain
from yafsdp_compile.report.formats import Report
from yafsdp_compile.report.monitoring import Monitor, monitor
from yafsdp_compile.report.region import Region

__all__ = ["Monitor", "Region", "Report", "explain", "monitor"]
