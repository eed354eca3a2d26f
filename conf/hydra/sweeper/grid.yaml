_target_: hydra_plugins.torchbed_sweepers.GridSweeper
params: null # a grid in a file: {seed: "0,1,2"}
