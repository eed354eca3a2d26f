"""Schedule-free optimizers, which train at one point and are scored at another."""
