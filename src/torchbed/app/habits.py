"""What users of lightning-hydra-template type, and what does that job here."""

_PATHS = "Relative paths start at the working directory, which is ${hydra:runtime.cwd}."
_FOLDER = "The run's folder is hydra.run.dir."
INSTEAD = {
    "train": "train.py always trains. To only test: python eval.py ckpt_path=RUN",
    "task_name": "Use name.",
    "trainer.num_nodes": "Start the nodes with torchrun or srun: see docs/scaling.md.",
    "trainer.gpus": "Use trainer=gpu, or trainer=ddp with trainer.devices.",
    "extras.print_config": "Use --cfg job.",
    "trainer.fast_dev_run": "Use debug=fdr.",
    "trainer.default_root_dir": _FOLDER,
    "trainer.enable_progress_bar": "Use ~callbacks.progress_bar.",
    "model.compile": "Use trainer.compile.",
    "data.pin_memory": "The trainer pins memory by itself.",
    "data.train_val_test_split": "Use data.val_fraction.",
    "callbacks.model_checkpoint.dirpath": _FOLDER,
    "callbacks.model_checkpoint.save_last": "Each run keeps its last.ckpt.",
    "hydra.sweeper.repeats": "It goes with hparams_search=optuna. A grid takes seed=0,1,2.",
    "hydra.sweeper.zip": "It goes with a grid, and not with a search.",
    "hydra.launcher.wait": "It goes with hydra/launcher=slurm.",
    "paths.output_dir": "Callbacks get the run's folder as context.folder, and loggers in start().",
    "paths.root_dir": _PATHS,
    "paths.work_dir": _PATHS,
}
