"""Writes a trained model into a folder that is fit to publish, and reads such folders."""
