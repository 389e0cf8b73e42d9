from tuner.contract.emulator.launch import Buffer, run_launch

__all__ = ["Buffer", "run_launch"]
