"""Fine-tuning any PyTorch model on a score that has no gradient."""

from sb3_softrl.finetune._language_model import Completion, LanguageModel
from sb3_softrl.finetune._scores import ScoreError
from sb3_softrl.finetune._tuner import FineTuner

__all__ = ["Completion", "FineTuner", "LanguageModel", "ScoreError"]
