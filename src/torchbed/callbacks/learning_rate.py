from torchbed.engine import Callback, Context


class LearningRate(Callback):
    """Logs the rate of the latest update: `lr`, or `lr/OPTIMIZER_GROUP` if there are several."""

    def on_step_end(self, context: Context) -> None:
        if context.logging:
            self._log(context)

    def on_epoch_end(self, context: Context) -> None:
        self._log(context)

    def _log(self, context: Context) -> None:
        rates = {
            f"lr/{number}_{index}": group["lr"]
            for number, optimizer in enumerate(context.optimizers)
            for index, group in enumerate(optimizer.param_groups)
        }
        for name, rate in rates.items():
            context.log(name if len(rates) > 1 else "lr", rate)
