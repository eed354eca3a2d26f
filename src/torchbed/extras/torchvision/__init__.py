"""torchvision's image classifiers."""
