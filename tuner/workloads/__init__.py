"""Reads workloads: driver lines and logs, find-db files, keys, CSV, JSON, profiler traces and ONNX models."""

from tuner.workloads.sources import read_workload, suite_names
from tuner.workloads.workload import LimitError, Workload

__all__ = ["LimitError", "Workload", "read_workload", "suite_names"]
