provenance:
  _target_: torchbed.callbacks.provenance.Provenance
  snapshot: true # copies the source into code/
  include: null # patterns of further files, such as [assets/*.json]; also if ignored or like a secret
  max_megabytes: null # of the snapshot; null is 20
