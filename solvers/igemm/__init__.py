"""Convolutions as implicit GEMMs on tensor cores. docs/implicit-gemm.md has the terms, and a worked example.

A problem is lowered to a `Gemm` (gemm.py). A main loop (mma.py, wgmma.py) cuts that into a `Tiling` for one
config, which is then priced (cost.py) or turned into launches (main_loop.py, passes.py).
"""
