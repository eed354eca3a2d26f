"""The usual cause of each failure, and its fix."""

from torchbed.extras.check.evidence import Place

VALIDATION = (
    "Evaluating has changed what the training reads: usually a plain attribute, a generator or an "
    "environment that both use. Change it only if self.training, keep it in a buffer, or give the "
    "evaluation its own. If the validation is meant to steer the training, add --skip validation."
)
WORKERS = (
    "Workers have copies of the Dataset from the epoch's start. If it changes within an epoch, or "
    "keeps a generator of its own, set data.num_workers=0."
)
BATCH_SIZE = (
    "The step's value is no mean over the batch's samples. Return a torchmetrics object for a "
    "score like F1 or AUROC, Mean(value, count) for a mean over tokens or pixels, and Sum(value) "
    "for a total. Otherwise, padding may lack its mask, a loader may drop its last batch, or the "
    "task may need a method batch_size(batch)."
)
CHECKPOINT = (
    "The scores depend on something that the task's state_dict lacks: usually a plain attribute or "
    "a buffer with persistent=False that the training changes, or a change to the data. Keep it in "
    "a buffer of the task, or in get_extra_state."
)
SAME_BATCHES = (
    "data.sharded says that each process reads its own share, so every sample counts twice. Set it "
    "to false, or divide the data by the process's rank."
)
COUPLED = (
    "The loss is no mean over single samples. If it is a mean over tokens or pixels, return "
    "Mean(loss, count), and for a total, Sum(loss). If its terms have different counts, divide "
    "each term's sum by the batch's size. If it couples the samples, as negatives or a batch's "
    "statistics do, join them with self.all_gather."
)


def for_seed(place: Place) -> str:
    timings = " If the metric measures time, add --ignore NAME." if place.kind == "metric" else ""
    return (
        "Some randomness doesn't come from the seed: a generator or an environment without a seed, "
        "the clock, or the order of a set. Use the global generators of torch, NumPy and random, "
        f"or seed yours from them, and sort the set.{timings}\n"
        "The other checks can't compare runs until this one holds."
    )


def for_resume(place: Place | None) -> str:
    if place and place.kind == "batch":
        return (
            "The batches depend on state that isn't saved: a generator, a buffer, what the model "
            "has made, or samples that are changed in place. Keep it in the state_dict of the Data "
            "or the callback that holds it, and use the model only in Data.start_epoch."
        )
    return (
        "Some state isn't saved: usually a counter, a generator or a list in a plain attribute. A "
        "task keeps it in a buffer or in get_extra_state, or uses self.progress.step. The data, a "
        "callback or an optimizer keeps it in its state_dict, and sets it in load_state_dict."
    )


def for_ranks(place: Place) -> str:
    if place.kind == "metric":
        return (
            "A score must cover all ranks' samples, each once. A list that steps append to has one "
            "rank's: return them as `outputs`. A mean of batch values depends on the division."
        )
    if place.kind in ("buffer", "frozen"):
        return "Each rank updates it from its own samples. Compute it from self.all_gather of them."
    return f"{COUPLED} With data.sharded=false, all processes must read the same stream."


def for_accumulation(place: Place) -> str:
    if place.kind != "gradient" or place.step > 1:
        return (
            "The step does something for each batch that belongs to the update, such as moving a "
            "teacher or counting. Do it in on_update_end, or use self.progress.step."
        )
    return f"{COUPLED} Accumulating can't join them."
