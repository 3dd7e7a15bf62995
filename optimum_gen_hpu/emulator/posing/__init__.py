"""Poses as a card, so that code which says "hpu" runs unchanged."""
