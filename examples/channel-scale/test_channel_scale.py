from channel_scale import ChannelScale

from tuner.contract import Rule, check_rules, check_solver


def key(kind="fwd-fp16", k=8, i="9x9", f="1x1", p="0x0", s="1x1", more=""):
    return f"{kind}-NCHW-n1-c8-k{k}-g8-i{i}-f{f}-p{p}-s{s}-d1x1{more}"


# Each row: words of the refusal, the last problem that is accepted, and the first that is refused.
RULES = [
    Rule("forward", key(), key("bwd-data-fp16")),
    Rule("floating-point", key("fwd-bf16"), key("fwd-int8")),
    Rule("plain", key(), key(more="-bias")),
    Rule("depthwise", key(), key(k=16)),
    Rule("1x1", key(), key(f="1x2")),
    Rule("no padding", key(), key(p="0x1", more="-o9x9")),
    Rule("no padding", key(), key(more="-o9x10")),
    Rule("stride of 1", key(), key(s="1x2", more="-o9x9")),
    Rule("32 bits", key(i=f"1x{2**28 - 1}"), key(i=f"1x{2**28}")),
]


def test_the_rules():
    check_rules(ChannelScale(), RULES)


def test_the_kernel():
    check_solver(ChannelScale(), emulate="h100", problems=20)  # gpu=0 runs it on a real one


def test_on_the_cpu():
    check_solver(ChannelScale(), problems=20)
