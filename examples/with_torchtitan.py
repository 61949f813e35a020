"""Runs torchtitan 0.2 with a Monitor. It takes the arguments of `-m torchtitan.train`.

resurge run --checkpoints outputs/checkpoint with_torchtitan.py --job.config_file llama3_8b.toml
"""

from torchtitan.train import Trainer, main

from resurge import Monitor


class MonitoredTrainer(Trainer):
    def train(self) -> None:
        manager, save = self.checkpointer, self.checkpointer.save

        def save_when_due(step: int, last_step: bool = False) -> None:
            if last_step:  # which may hold the model alone, so the job must not exit to resume it
                save(step, last_step)
            elif monitor.step(step):
                save(step)
                monitor.saved(step, f"{manager.folder}/step-{step}", wait=manager.save_future)

        with Monitor(every=manager.interval) as monitor:
            manager.save, manager.interval = save_when_due, 1
            super().train()


main(MonitoredTrainer)
