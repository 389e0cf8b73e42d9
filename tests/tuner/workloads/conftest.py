import pytest

from tuner.workloads import read_workload


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Read text or bytes from a file called `in`: its counts by key, and the workload."""
    monkeypatch.chdir(tmp_path)

    def run(content, name="in", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        workload = read_workload([name], **options)
        return {problem.key: count for problem, count in workload.counts.items()}, workload

    return run
