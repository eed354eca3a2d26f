"""Activation checkpointing, and networks that are built on the meta device."""
