"""Calls stay in whichever context of their GPU is current."""

import contextlib

import pytest

import tuner
from solvers.cuda.driver import checked

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def green_context(sm_count):
    from cuda.bindings import driver

    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    device = checked(driver.cuDeviceGet(0))
    all_sms = checked(driver.cuDeviceGetDevResource(device, kind))
    parts, _, _ = checked(driver.cuDevSmResourceSplitByCount(1, all_sms, 0, sm_count))
    description = checked(driver.cuDevResourceGenerateDesc(parts[:1], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(driver.cuGreenCtxCreate(description, device, flags))
    checked(driver.cuCtxPushCurrent(checked(driver.cuCtxFromGreenCtx(green))))
    try:
        yield
        checked(driver.cuCtxSynchronize())
    finally:
        checked(driver.cuCtxPopCurrent())


@pytest.mark.parametrize(
    ("solver", "batch", "taps", "groups"),
    [
        ("=igemm-fwd-wgmma", 64, 3, 1),
        ("=igemm-fwd-wgmma", 1, 3, 1),
        ("gemm-rewrite", 64, 1, 1),
        ("depthwise", 8, 3, 512),
    ],
)
def test_a_call_in_a_green_context_waits_for_its_input(solver, batch, taps, groups):
    import torch

    x, w = (
        torch.randn(shape, device="cuda", dtype=torch.half).contiguous(memory_format=torch.channels_last)
        for shape in ((batch, 512, 14, 14), (512, 512 // groups, taps, taps))
    )
    later = torch.zeros_like(x)
    with tuner.options(only_solver=solver):
        torch.cuda.synchronize()
        with green_context(16):  # first, so that the kernels are also loaded from here
            tuner.conv_forward(later, w, groups=groups)
            torch.cuda._sleep(100_000_000)
            found = tuner.conv_forward(later.copy_(x), w, groups=groups).clone()
        assert torch.equal(found, tuner.conv_forward(x, w, groups=groups))
