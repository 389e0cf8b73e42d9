"""Shapes from public bug reports against other libraries, and more with tensors beyond 2^31 elements."""

from solvers import Problem

_REPORTED = {
    "fwd-bf16-NCDHW-n1-c16-k16-g1-i124x1282x722-f1x3x3-p0x0x0-s1x1x1-d1x1x1": "pytorch/pytorch#163539",
    "bwd-data-fp32-NCHW-n64-c256-k256-g1-i56x56-f1x1-p0x0-s1x1-d1x1": "ROCm/MIOpen#636",
    "bwd-weights-fp32-NCHW-n64-c128-k128-g1-i112x112-f3x3-p1x1-s1x1-d1x1": "ROCm/MIOpen#51",
    "bwd-data-fp16-NCHW-n8-c16-k32-g1-i14x14-f1x1-p1x1-s1x1-d1x1": "ROCm/MIOpen#917",
    "fwd-fp16-NCHW-n64-c32-k128-g1-i7x7-f3x3-p0x0-s2x2-d1x1": "ROCm/MIOpen#936",
    "fwd-fp16-NCHW-n128-c832-k128-g1-i7x7-f1x1-p0x0-s1x1-d1x1": "ROCm/MIOpen#1189",
    "fwd-fp16-NCHW-n2-c32-k32-g32-i16x16-f3x3-p0x0-s1x1-d1x1": "ROCm/rocm-libraries#12334",
    "bwd-data-fp32-NCHW-n2-c256-k512-g1-i64x64-f3x3-p1x1-s1x1-d1x1": "ROCm/MIOpen#422",
    "bwd-weights-fp32-NCHW-n2-c512-k12-g1-i256x256-f1x1-p0x0-s1x1-d1x1": "ROCm/MIOpen#422",
    "fwd-fp32-NHWC-n1-c3-k5-g1-i7x7-f3x3-p0x0-s1x1-d1x1": "pytorch/pytorch#77299",
    "fwd-fp16-NCHW-n1-c128-k3-g1-i4096x4096-f1x1-p0x0-s1x1-d1x1": "pytorch/pytorch#44109",
    "fwd-fp32-NCDHW-n1-c32-k1-g1-i512x512x256-f1x1x1-p0x0x0-s1x1x1-d1x1x1": "pytorch/pytorch#43476",
    "fwd-fp32-NCHW-n4-c16384-k262144-g1-i1x1-f1x1-p0x0-s1x1-d1x1": "pytorch/pytorch#77844",
    "fwd-fp32-NCHW-n1-c256-k256-g1-i120x192-f3x3-p1x1-s1x1-d1x1": "pytorch/pytorch#544",
    "bwd-data-fp16-NHWC-n1-c90-k45-g1-i256x480-f2x2-p1x1-s2x2-d1x1": "NVIDIA/cutlass#651",
    "bwd-data-fp32-NCHW-n1024-c256-k1-g1-i32x32-f5x5-p2x2-s1x1-d1x1": "ROCm/MIOpen#3540",
    "fwd-fp16-NCDHW-n1-c256-k256-g1-i33x50x50-f3x3x3-p0x0x0-s1x1x1-d1x1x1": "ROCm/TheRock#798",
    "fwd-int8-NCHW-n1-c1-k1-g1-i24x24-f1x1-p1x1-s1x1-d1x1": "ROCm/MIOpen#1569",
    "fwd-fp32-NCHW-n20-c2-k28-g1-i50x50-f3x3-p0x0-s1x1-d1x1": "ROCm/MIOpen#1878",
    "fwd-fp32-NCHW-n16-c2048-k512-g1-i7x7-f1x1-p0x0-s1x1-d1x1": "ROCm/MIOpen#2017",
    "bwd-data-fp32-NCHW-n12-c1-k2049-g1-i1x351232-f1x4096-p0x0-s1x1024-d1x1": "NVIDIA/TensorRT-RTX-EP-ABI#8",
}
_HUGE = (
    "fwd-fp16-NHWC-n9-c64-k64-g1-i2048x2048-f3x3-p1x1-s1x1-d1x1-bias-relu",
    "bwd-data-fp16-NHWC-n9-c64-k32-g1-i2048x2048-f3x3-p1x1-s2x2-d1x1",
    "bwd-data-bf16-NCHW-n9-c64-k16-g1-i2048x2048-f1x1-p0x0-s1x1-d1x1",
    "bwd-weights-bf16-NHWC-n9-c64-k16-g1-i2048x2048-f1x1-p0x0-s1x1-d1x1",
    "fwd-fp16-NCHW-n9-c64-k64-g64-i2048x2048-f3x3-p1x1-s1x1-d1x1",
    "bwd-weights-bf16-NHWC-n9-c64-k64-g64-i2048x2048-f3x3-p1x1-s2x2-d1x1",
    "norm-fwd-bf16-NCHW-group-n1-c128-g32-i16777224-weight-bias",
    "norm-bwd-bf16-NHWC-batch-n33-c64-i1048576-weight-gradients",
    "norm-bwd-bf16-NCHW-batch-n600-c64-i65536-weight-gradients",
    "norm-fwd-bf16-NCHW-pixel-n6-c96-i4194304-weight-silu",
)

REPORTED = {Problem.from_key(key): report for key, report in _REPORTED.items()}
HUGE = [Problem.from_key(key) for key in _HUGE]
