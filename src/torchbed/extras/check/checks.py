"""The checks. Each runs the trials that it needs, and says whether they agree."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from torchbed.app.outcome import JobFailed
from torchbed.extras.check import advice
from torchbed.extras.check.evidence import (
    Reason,
    first_beyond_rounding,
    first_other_score,
    first_unequal,
)
from torchbed.extras.check.runner import Runner
from torchbed.extras.check.variant import Variant

HOLDS, FAILS, NOT_COMPARABLE, SKIPPED = "holds", "FAILS", "not comparable", "skipped"
# With any of these, it matters how a batch is divided.
OF_ANY_DIVISION = (
    Reason.RANDOM_TRAINING,
    Reason.BATCH_NORM,
    Reason.RANDOM_COLLATE,
    Reason.SIXTEEN_BITS,
)
OF_EVALUATION = (Reason.RANDOM_EVALUATION, Reason.RANDOM_COLLATE, Reason.SIXTEEN_BITS)
# A norm layer's statistics and extra state may be each rank's own.
OF_EACH_RANK = re.compile(r"(running_(mean|var)|_extra_state)$")


class Verdict(NamedTuple):
    result: str
    explanation: str = ""

    def phrase(self) -> str:
        return "fails" if self.result == FAILS else f"is {self.result}"


def fails(finding: str, cause_and_fix: str) -> Verdict:
    return Verdict(FAILS, f"{finding}.\n{cause_and_fix}")


def not_comparable(reason: str) -> Verdict:
    return Verdict(NOT_COMPARABLE, f"{reason}.")


def check_seed(runner: Runner) -> Verdict:
    if found := first_unequal(runner.reference, runner.again, runner.reference.seen):
        return fails(found.text, advice.for_seed(found.place))
    return Verdict(HOLDS)


def check_resume(runner: Runner) -> Verdict:
    reference = runner.reference
    stop = min((step for step, epoch in reference.epochs.items() if epoch == 1), default=1)
    (stopped,) = runner.run("stopped", Variant(stop_at=stop, keeps_workers=True))
    (resumed,) = runner.run("stopped", Variant(keeps_workers=True), resumes="stopped")
    resumed.seen = stopped.seen | resumed.seen
    found = first_unequal(reference, resumed, reference.seen)
    if found and found.place.step <= stop and reference.has_workers:
        return fails(f"with data.num_workers and without, {found.text}", advice.WORKERS)
    lost = []
    for name, value in reference.attributes.items():
        after = resumed.attributes.get(name, value)
        # What also differs for the same seed is a measurement, such as a time.
        if after != value and runner.again.attributes.get(name) == value:
            lost.append(f"{name} ends at {after:.6g} in place of {value:.6g}")
    if findings := [*([found.text] if found else []), *lost[:3]]:
        cause = advice.for_resume(None if lost or not found else found.place)
        cause += "" if found else " If the training never reads it, add --ignore NAME."
        return fails(f"after a stop at update {stop}, {', and '.join(findings)}", cause)
    return Verdict(HOLDS)


def check_validation(runner: Runner) -> Verdict:
    reference = runner.reference
    if not any(name.startswith("val/") for name in reference.scores):
        return not_comparable("the experiment has no validation")
    (without,) = runner.run(
        "unvalidated", check_val_every_n_epoch=None, num_sanity_val_steps=0, validate_on_start=False
    )
    places = [x for x in reference.seen if x.kind != "metric" or x.name.startswith("train/")]
    if found := first_unequal(reference, without, places):
        if Reason.PLATEAU in reference.reasons and reference.epochs.get(found.place.step):
            return not_comparable(Reason.PLATEAU)
        return fails(found.text, advice.VALIDATION)
    return Verdict(HOLDS)


def check_batch_size(runner: Runner) -> Verdict:
    if not runner.reference.scores:
        return not_comparable("the experiment has no validation and no test")
    loaded = runner.loaded
    if reason := loaded.first_reason([*OF_EVALUATION, Reason.COUPLED_EVALUATION]):
        return not_comparable(reason)
    if Reason.SIXTEEN_BITS in runner.reference.reasons:
        return not_comparable(Reason.SIXTEEN_BITS)
    if not (results := loaded.scores_by_batch_size):
        return not_comparable("no split is scored in batches whose size can be lowered")
    for (size, scores), (other_size, others) in zip(results[::2], results[1::2], strict=True):
        if found := first_other_score(scores, others):
            return fails(f"{found}, at batch sizes {size} and {other_size}", advice.BATCH_SIZE)
    return Verdict(HOLDS)


def check_checkpoint(runner: Runner) -> Verdict:
    if not runner.reference.scores:
        return not_comparable("the experiment has no validation and no test")
    if found := first_other_score(runner.reference.scores, runner.loaded.scores):
        return fails(f"{found} after loading", advice.CHECKPOINT)
    return Verdict(HOLDS)


def check_ranks(runner: Runner) -> Verdict:
    if not runner.has_two_devices():
        return not_comparable("this machine has only one such device")
    alone, turns = runner.reference, 1
    if Reason.READY_BATCHES in alone.reasons and Reason.SHARDED not in alone.reasons:
        turns = 2  # The ranks take the batches in turns, as if one process accumulated them.
        accumulated = turns * runner.accumulated
        (alone,) = runner.run("turns", batches_per_update=2, accumulate_grad_batches=accumulated)
    main, other = runner.run("ranks", devices=2, batches_per_update=turns)
    is_sharded = Reason.SHARDED in main.reasons
    if is_sharded and main.batches() == other.batches() and len(set(main.batches())) > 1:
        return fails("both ranks train on the same batches", advice.SAME_BATCHES)
    buffers = [x for x in main.seen if x.kind == "buffer" and not OF_EACH_RANK.search(x.name)]
    if found := first_unequal(main, other, [x for x in buffers if main.seen[x].values.size]):
        return fails(f"between the ranks, {found.text}", advice.for_ranks(found.place))
    reasons = [*OF_ANY_DIVISION, Reason.SHARDED]
    if turns > 1:
        reasons += [Reason.COUPLED_TRAINING, Reason.SPECTRAL_NORM]
    reason = alone.first_reason(reasons) or main.first_reason(reasons)
    # The initial weights' scores can be compared, even if the trainings can't.
    places = [x for x in alone.seen if not (reason and x.step)]
    # A limit takes other batches from a split that each rank reads for itself.
    if alone.first_reason(OF_EVALUATION) or runner.plan.config["data"].get("sharded") or is_sharded:
        places = [x for x in places if x.kind != "metric"]
    if found := first_beyond_rounding(alone, main, places):
        return fails(found.text, advice.for_ranks(found.place))
    return not_comparable(reason) if reason else Verdict(HOLDS)


def check_accumulation(runner: Runner) -> Verdict:
    whole = runner.reference
    of_batching = (Reason.READY_BATCHES, Reason.SAMPLED_BATCHES, Reason.DROPS_LAST)
    of_steps = (Reason.COUPLED_TRAINING, Reason.SPECTRAL_NORM)
    if reason := whole.first_reason([*OF_ANY_DIVISION, *of_steps, *of_batching]):
        return not_comparable(reason)
    size = whole.batch_size
    if not (pieces := next((each for each in range(2, size + 1) if size % each == 0), None)):
        return not_comparable("a batch of one sample can't be divided")
    accumulated = pieces * runner.accumulated
    (divided,) = runner.run(
        "pieces", Variant(pieces), batches_per_update=pieces, accumulate_grad_batches=accumulated
    )
    places = [x for x in whole.seen if x.kind != "metric"]  # The limit takes fewer samples now.
    if found := first_beyond_rounding(whole, divided, places):
        finding = f"with each batch in {pieces} pieces, {found.text}"
        return fails(finding, advice.for_accumulation(found.place))
    return Verdict(HOLDS)


class Check(NamedTuple):
    title: str
    run: Callable[[Runner], Verdict]


CHECKS = {
    "seed": Check("the same seed twice", check_seed),
    "resume": Check("stopped in mid-epoch and resumed", check_resume),
    "validation": Check("with and without validation", check_validation),
    "batch-size": Check("scored at another batch size", check_batch_size),
    "checkpoint": Check("the checkpoint, loaded and scored", check_checkpoint),
    "ranks": Check("one process and two", check_ranks),
    "accumulation": Check("whole and accumulated batches", check_accumulation),
}


def run_checks(runner: Runner, skipped: Collection[str] = ()) -> dict[str, Verdict]:
    """It raises `JobFailed` if the experiment doesn't run at all."""
    verdicts: dict[str, Verdict] = {}
    runner.reference  # noqa: B018
    for name, check in CHECKS.items():
        if name in skipped:
            verdicts[name] = Verdict(SKIPPED)
        elif "seed" in verdicts and verdicts["seed"].result == FAILS:
            verdicts[name] = Verdict(NOT_COMPARABLE)  # Any two runs would differ.
        else:
            try:
                verdicts[name] = check.run(runner)
            except JobFailed as failure:
                error = failure.outcome.traceback.rstrip() or str(failure)
                verdicts[name] = Verdict(FAILS, f"its run ended with an error.\n{error}")
    return verdicts
