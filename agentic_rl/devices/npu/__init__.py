"""Ascend NPUs. script/check_ascend.py checks this folder against the vendor's sources."""
