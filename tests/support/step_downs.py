"""Collects the notices which say that a check of the device has failed."""

import contextlib
import logging

from optimum_gen_hpu.errors import PLEASE_REPORT, logger


@contextlib.contextmanager
def step_downs():
    said = []
    handler = logging.Handler()
    handler.addFilter(lambda record: PLEASE_REPORT in record.getMessage())
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)
