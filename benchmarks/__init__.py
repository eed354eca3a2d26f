"""Speed beside hand-written loops and the peers. Run with `make bench`."""
