from channel_scale import ChannelScale

from tuner.contract import check_solver


def test_contract():
    check_solver(ChannelScale(), problems=20)  # gpu=0 checks the kernel
