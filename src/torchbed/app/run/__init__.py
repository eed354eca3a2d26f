"""One job: planning it, claiming its folder, executing it and recording its result."""
