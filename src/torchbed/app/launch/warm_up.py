"""Importing this does the slow things that are alike for all of a sweep's trainings."""

import torch
import torch.utils.serialization  # The first save would import it.

from torchbed import extras
from torchbed.app.roles import Roles
from torchbed.utils import code_hashes, packages, snapshot, sources

torch.optim.SGD([torch.empty(0)])  # This makes torch import its compiler, which takes seconds.
extras.modules("plugin")
extras.modules("checkpoint_format")
Roles.built_in().describe()
packages.requirements()
snapshot.read_imported()
# This caches what it parses. The extras' plugins are no part of a model or of data.
code_hashes.hash_code(x for x in snapshot.imported if not x.startswith(extras.__name__))
if (sources.ROOT / sources.STORED_LISTING).exists():
    snapshot.digest(snapshot.take(sources.list_project()).files)
