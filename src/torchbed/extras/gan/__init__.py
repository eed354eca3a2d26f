"""A small GAN, as an example of two objectives."""
