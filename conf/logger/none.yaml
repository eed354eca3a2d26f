# No loggers. result.json is still written.
