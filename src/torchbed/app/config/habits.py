"""What users of lightning-hydra-template type, and what does that job here."""

import re

_PATHS = "Relative paths start at the working directory, which is ${hydra:runtime.cwd}."
_INSTEAD = {
    "train": "train.py always trains. To only test: python eval.py ckpt_path=RUN",
    "task_name": "Use name.",
    "trainer.fast_dev_run": "Use debug=fdr.",
    "model.compile": "Use trainer.compile.",
    "paths.output_dir": "Callbacks get the run's folder as context.folder, and loggers in start().",
    "paths.root_dir": _PATHS,
    "paths.work_dir": _PATHS,
}


def advice_for_key(key: str) -> str | None:
    return _INSTEAD.get(key)


def advice_for_error(error: BaseException) -> str | None:
    """For an interpolation of one of these keys. Only the error's text names it."""
    found = re.search(r"Interpolation key '([\w.]+)'", f"{error} {error.__cause__}")
    advice = found and advice_for_key(found[1])
    return f"there is no ${{{found[1]}}}. {advice}" if found and advice else None
