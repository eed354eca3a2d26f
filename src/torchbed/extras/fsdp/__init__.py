"""`trainer=fsdp`: each rank holds some rows of every weight, gradient and optimizer state."""

STRATEGY = "fsdp"
