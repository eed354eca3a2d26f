"""The keys that `conf/hydra/launcher/slurm.yaml` adds. Hydra refuses those that a schema lacks."""

from contextlib import suppress
from dataclasses import dataclass

from hydra.core.config_store import ConfigStore

with suppress(ImportError):  # The launcher is optional.
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

    @dataclass
    class SlurmSchema(SlurmQueueConf):
        wait: bool = True
        retry_failed: bool = False

    ConfigStore.instance().store("submitit_slurm_schema", SlurmSchema, group="hydra/launcher")
