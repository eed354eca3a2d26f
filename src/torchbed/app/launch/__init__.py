"""Processes: starting and watching ranks, or joining those that a cluster started."""
