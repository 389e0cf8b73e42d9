"""Reads workloads: driver lines and logs, find-db files, keys, CSV, JSON Lines and ONNX models."""

from tuner.workloads.sources import read_workload, suite_names
from tuner.workloads.workload import Workload

__all__ = ["Workload", "read_workload", "suite_names"]
