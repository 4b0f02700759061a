"""Advantages, losses and the methods built from them."""
