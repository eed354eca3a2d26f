"""`trainer=dp`: one process divides each batch among its GPUs."""

STRATEGY = "dp"
ONE_PROCESS = True
