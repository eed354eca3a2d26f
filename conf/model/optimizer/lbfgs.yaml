_target_: torch.optim.LBFGS
_partial_: true
lr: 1.0 # the line search's first step
max_iter: 5 # iterations per update
history_size: 20 # curvature pairs kept
line_search_fn: strong_wolfe # or null for fixed steps
