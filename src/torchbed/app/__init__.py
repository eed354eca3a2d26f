"""All that knows Hydra: entry points, config checks, run folders, launching and sweeps."""
