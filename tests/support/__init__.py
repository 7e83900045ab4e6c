"""Imported before torch, by pytest's processes and by those that tests launch."""

from vlp.cli import collect_garbage_seldom

collect_garbage_seldom()
