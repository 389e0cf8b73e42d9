"""Convolutions as implicit GEMMs on tensor cores.

A problem is lowered to a `Gemm` (gemm.py), cut into tiles by a config (tiling.py), and then either
priced (cost.py) or turned into launches (launches.py).
"""
