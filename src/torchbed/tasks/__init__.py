"""Steps and losses."""
