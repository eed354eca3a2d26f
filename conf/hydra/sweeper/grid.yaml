_target_: hydra_plugins.torchbed_sweepers.ImportedSweeper
path: torchbed.app.grid.Grid
params: null # a grid in a file: {seed: "0,1,2"}
zip: null # keys whose values are paired in order, and not crossed: [model,model.optimizer.lr]
