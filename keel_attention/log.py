"""Keel's lines in the log. A model repeats a call thousands of times, so each is written once."""

import logging

logged: set[str] = set()


def log_once(level: int, message: str) -> None:
    if message not in logged:
        logged.add(message)
        logging.getLogger("keel").log(level, "%s", message)
