"""Reads workloads: driver lines, logs, MIOpen's databases, keys, CSV, JSON, profiler traces and ONNX."""

from tuner.workloads.sources import read_workload, suite_names
from tuner.workloads.workload import LimitError, Workload
