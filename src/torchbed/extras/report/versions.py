"""Numbers the versions of the code and of the data that the runs ran on."""

from collections.abc import Iterator
from itertools import combinations

from torchbed.app.version import CONTENTS, THEN, is_of_template
from torchbed.extras.report.runs import RunSummary
from torchbed.extras.report.settings import RunKeys
from torchbed.utils.roles import Role
from torchbed.utils.text import list_some, show

KINDS = {"code_version": "code", "data_version": "data"}  # by their columns
SAME_SAMPLES = ("data.batch_size", "data.drop_last", "data.balanced")  # whatever their values

# A checksum by its name and by what must be equal for it to compare with another.
Facts = dict[tuple[str, object], object]


def number_versions(runs: list[RunSummary]) -> None:
    """Runs share a version unless something that both have recorded differs. The oldest is 1."""
    keys = RunKeys(runs)
    for column in KINDS:
        versions: list[Facts] = []  # The newest comes first, and takes the runs that fit several.
        for run in sorted(runs, key=lambda run: run.order, reverse=True):
            own = _facts(run, column, keys)
            fitting = (n for n, facts in enumerate(versions) if not _differing(facts, own))
            if (place := next(fitting, len(versions))) == len(versions):
                versions.append({})
            versions[place] |= own
            run.versions[column] = place
        for run in runs:
            run.versions[column] = len(versions) - run.versions[column]


def describe_versions(runs: list[RunSummary], column: str, keys: RunKeys) -> Iterator[str]:
    """Says in what each version of these runs differs from the last one before it that does."""
    versions: dict[int, Facts] = {}
    for run in runs:
        versions.setdefault(run.versions[column], {}).update(_facts(run, column, keys))
    found = {}
    for old, new in combinations(sorted(versions), 2):
        if names := _differing(versions[old], versions[new]):
            causes = [name for name in names if name.startswith("what ")] or names
            found[new] = f"{column} {new} differs from {old} in {list_some(causes, 6)}."
    yield from found.values()
    for number, facts in versions.items():
        if found and any(THEN in str(checksum) for checksum in facts.values()):
            yield f"{column} {number} was resumed across a change."


def have_same_split(first: RunSummary, second: RunSummary, stage: str, keys: RunKeys) -> bool:
    """Whether both scored the same samples, however each preprocessed them."""
    ones, others = (keys.with_defaults(run.settings) for run in (first, second))
    one, other = first.version, second.version
    limit = ones.get(key := f"trainer.limit_{stage}_batches", 1.0)
    same = [key, "data.batch_size"] if repr(limit) != "1.0" else [key]
    if any(repr(ones.get(each)) != repr(others.get(each)) for each in same):
        return False
    if repr(limit) != "1.0" and one.split_revision != other.split_revision:
        return False
    if stage in one.places and stage in other.places:
        if stage in one.samples and one.samples[stage] == other.samples.get(stage):
            return True
        is_cut_alike = one.places[stage] == other.places[stage]
    else:
        is_cut_alike = keys.split(ones) == keys.split(others)
        is_cut_alike &= one.split_revision == other.split_revision
    sets = ("data._target_", "data.train._target_", f"data.{stage}._target_")
    files = [key for key in one.files.keys() & other.files.keys() if _may_hold(key, stage)]
    return (
        is_cut_alike
        and first.versions["data_version"] == second.versions["data_version"]
        and all(ones.get(key) == others.get(key) for key in sets)
        and all(one.files[key] == other.files[key] for key in files)
    )


def _may_hold(key: str, stage: str) -> bool:
    return not key.startswith(("weights_path", "data.test" if stage == "val" else "data.val"))


def _facts(run: RunSummary, column: str, keys: RunKeys) -> Facts:
    version, settings = run.version, keys.with_defaults(run.settings)
    if column == "code_version":
        # After an update of the template, its own files don't compare.
        return {(x, version.core * is_of_template(x)): y for x, y in version.code.items()}
    unused = Role.NEUTRAL, Role.OUTPUT_PATH
    facts: Facts = {}
    for name, checksum in version.files.items():
        if not keys.has(key := name.removesuffix(CONTENTS), *unused):
            facts[f"what {key} holds", (name, show(settings.get(key)))] = checksum
    # The task counts too, since it may ask for classes or for numbers.
    of_data = [key for key in settings if key.startswith("data.") or key == "model._target_"]
    data = keys.configuration({key: settings[key] for key in of_data if key not in SAME_SAMPLES})
    fold = keys.replicate({key: settings[key] for key in of_data})
    for stage, checksum in {} if version.follows_seed else version.samples.items():
        if stage == "all":
            facts["the samples", data] = checksum
        else:
            facts[f"the {stage} split", (data, fold)] = checksum
    if run.status == "finished":
        limits = [repr(settings.get(f"trainer.limit_{x}_batches")) for x in ("val", "test")]
        facts["the rules that chose the scored samples", (data, *limits)] = version.split_revision
    return facts


def _differing(ones: Facts, others: Facts) -> list[str]:
    return list(
        dict.fromkeys(key[0] for key in others if ones.get(key, others[key]) != others[key])
    )
