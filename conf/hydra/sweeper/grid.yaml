_target_: hydra_plugins.torchbed_sweepers.ImportedSweeper
path: torchbed.app.grid.Grid
params: null # a grid in a file: {seed: "0,1,2"}
