"""The keyword BREAK, for those who read a prompt and those who encode it."""

import re


def keyword(pattern: str) -> str:
    """Matches outside a Latin word or a number. Chinese has no spaces to put around it."""
    return rf"(?<![A-Za-z\d])(?:{pattern})(?![A-Za-z\d])"


BREAK = re.compile(keyword("BREAK"))
