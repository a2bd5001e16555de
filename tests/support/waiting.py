"""Waiting for a condition instead of for a length of time."""

import time

import pytest


def poll(predicate, timeout):
    """Return the first true value of `predicate()`, or its last one when the time is up."""
    began = time.monotonic()
    pause = 0.002
    while not (value := predicate()) and (waited := time.monotonic() - began) < timeout:
        time.sleep(pause)
        pause = min(pause * 2, 0.03 + waited / 100)
    return value


def wait_for(predicate, timeout=30, what=""):
    """Return the first true value of `predicate()`, or fail the test."""
    __tracebackhide__ = True
    return poll(predicate, timeout) or pytest.fail(f"Waited {timeout} s in vain for {what or predicate}")
