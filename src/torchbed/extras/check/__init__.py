"""`torchbed-check`: trains an experiment for a few updates in several ways, and compares them."""
