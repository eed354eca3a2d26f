"""All that knows Hydra. Its folders import in one direction: sweep, report, run, launch, config."""
