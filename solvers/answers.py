"""A child process answers its parent on stdout, where Python's start-up files and libraries may print too."""

import os
from typing import IO

_MARK = b"convtune's answers follow\n"


def take_stdout() -> IO[bytes]:
    """In the child: the pipe, for its answers alone. Whatever is printed from now on goes to stderr."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.write(answers.fileno(), _MARK)
    return answers


def skip_to_answers(pipe: IO[bytes]) -> bool:
    """In the parent. False if the child ended first."""
    return any(line.endswith(_MARK) for line in pipe)
