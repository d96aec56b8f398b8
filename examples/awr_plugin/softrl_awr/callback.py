"""A callback that the plugin adds to its own runs."""

from stable_baselines3.common.callbacks import BaseCallback


class LogBestReturn(BaseCallback):
    """Adds the best of the recent returns to the logs."""

    softrl_passive = True

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if episodes := self.model.ep_info_buffer:
            self.logger.record("rollout/best_return", max(episode["r"] for episode in episodes))
