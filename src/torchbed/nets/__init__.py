"""Plain `nn.Module`s. They import only torch and torchvision."""
