"""Decisions go to the standard logger "torch_autosched": each one at INFO, and its details at DEBUG."""

import logging

LOGGER = logging.getLogger("torch_autosched")
