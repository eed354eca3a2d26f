provenance:
  _target_: torchbed.callbacks.provenance.Provenance
  snapshot: true # copies the source into code/
