"""Asking over and over while a test does something."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(ask):
    """Gives all answers. The first exception is raised at the end."""
    answers, done = [], threading.Event()

    def run():
        while not done.wait(0.1):
            answers.append(ask())

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run)
        try:
            yield answers
        finally:
            done.set()
    running.result()
