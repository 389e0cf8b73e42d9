import dataclasses

import pytest

from solvers.device import CPU
from solvers.registry import all_solvers
from tests.emulator import A100, H100, needs_compiler
from tuner.contract import Rule, check_rules

pytestmark = needs_compiler

TURING = dataclasses.replace(A100, compute_capability=75)
SMALL = "fp16-NHWC-n1-c16-k16-g1-i4x4-f3x3-p1x1-s1x1-d1x1"
FWD, BWD = "fwd-fp16-NHWC-n1-c16-k16-g1", "bwd-data-fp16-NHWC-n1-c16-k16-g1"
STEM_BWD = "bwd-data-fp16-NHWC-n1-c8-k16-g1"
FWD_3D = "fwd-fp16-NDHWC-n1-c16-k16-g1"

RULES = {
    "igemm-fwd": [
        Rule("computes fwd", f"fwd-{SMALL}", f"bwd-data-{SMALL}"),
        Rule("sm_80 or later", f"fwd-{SMALL}", f"fwd-{SMALL}", A100, TURING),
        Rule("sm_80 or later", f"fwd-{SMALL}", f"fwd-{SMALL}", A100, CPU),
        Rule("across its channels", f"fwd-{SMALL}".replace("g1", "g8"), f"fwd-{SMALL}".replace("g1", "g16")),
        Rule(
            "pixels in 32 bits",
            f"{FWD}-i1x1073217535-f1x1-p0x0-s1x1-d1x1",
            f"{FWD}-i1x1073217536-f1x1-p0x0-s1x1-d1x1",
        ),
        Rule(
            "channels and taps in 32 bits",
            "fwd-fp16-NCHW-n1-c16-k536870912-g1-i1x1-f1x1-p0x0-s1x1-d1x1",
            "fwd-fp16-NCHW-n1-c16-k536870913-g1-i1x1-f1x1-p0x0-s1x1-d1x1",
        ),
        Rule(
            "a sum this long is split",
            "fwd-fp16-NHWC-n1-c65536-k65536-g1-i1x32768-f1x1-p0x0-s1x1-d1x1",
            "fwd-fp16-NHWC-n1-c65544-k65536-g1-i1x32768-f1x1-p0x0-s1x1-d1x1",
        ),
    ],
    "igemm-fwd-wgmma": [
        Rule("Hopper", f"fwd-{SMALL}", f"fwd-{SMALL}", H100, A100),
        Rule("strides up to 8", f"{FWD}-i1x40-f1x2-p0x0-s1x8-d1x1", f"{FWD}-i1x40-f1x2-p0x0-s1x9-d1x1"),
        Rule(
            "16 bits for 1 axes",
            f"{FWD}-i1x8-f1x2-p0x32768-s1x1-d1x65535",
            f"{FWD}-i1x8-f1x2-p0x32769-s1x1-d1x65535",
        ),
        Rule(
            "8 bits for 2 axes", f"{FWD}-i2x8-f1x2-p0x128-s1x1-d1x255", f"{FWD}-i2x8-f1x2-p0x129-s1x1-d1x255"
        ),
        Rule(
            "8 bits for 2 axes", f"{FWD}-i2x8-f1x2-p0x128-s1x1-d1x255", f"{FWD}-i2x8-f1x2-p0x128-s1x1-d1x256"
        ),
        Rule(
            "5 bits for 3 axes",
            f"{FWD_3D}-i2x2x4-f1x1x1-p0x0x15-s1x1x1-d1x1x1",
            f"{FWD_3D}-i2x2x4-f1x1x1-p0x0x16-s1x1x1-d1x1x1",
        ),
    ],
    "igemm-v4r1-bwd-data": [
        Rule("computes bwd-data", f"bwd-data-{SMALL}", f"fwd-{SMALL}"),
        Rule("72 phases", f"{BWD}-i1x200-f1x3-p0x0-s1x70-d1x1", f"{BWD}-i1x200-f1x3-p0x0-s1x71-d1x1"),
        Rule(
            "over 8 times",
            f"{STEM_BWD}-i1x200-f1x20-p0x0-s1x80-d1x5",
            f"{STEM_BWD}-i1x200-f1x20-p0x0-s1x81-d1x5",
        ),
        Rule("spread a NaN", f"{BWD}-i1x200-f1x80-p0x0-s1x80-d1x1", f"{BWD}-i1x200-f1x79-p0x0-s1x80-d1x1"),
        Rule(
            "the weights' rows",
            f"{BWD}-i1x67108864-f1x33554432-p0x0-s1x1024-d1x1",
            f"{BWD}-i1x67108864-f1x33555456-p0x0-s1x1024-d1x1",
        ),
    ],
    "igemm-v4r1-bwd-data-wgmma": [
        Rule("Hopper", f"bwd-data-{SMALL}", f"bwd-data-{SMALL}", H100, A100),
        Rule(
            "8 bits for 2 axes", f"{BWD}-i2x130-f1x2-p0x0-s1x1-d1x128", f"{BWD}-i2x130-f1x2-p0x0-s1x1-d1x129"
        ),
    ],
    "igemm-bwd-weights": [Rule("computes bwd-weights", f"bwd-weights-{SMALL}", f"fwd-{SMALL}")],
    "igemm-bwd-weights-wgmma": [
        Rule(
            "strides up to 8",
            "bwd-weights-fp16-NHWC-n1-c16-k16-g1-i40x4-f2x1-p0x0-s8x1-d1x1",
            "bwd-weights-fp16-NHWC-n1-c16-k16-g1-i40x4-f2x1-p0x0-s9x1-d1x1",
        ),
    ],
}


@pytest.mark.parametrize(("name", "rule"), [(name, rule) for name in RULES for rule in RULES[name]], ids=str)
def test_rule(name, rule):
    check_rules(all_solvers()[name], [rule])
