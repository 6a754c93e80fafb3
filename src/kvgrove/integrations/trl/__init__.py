"""TRL's trainers, with rollouts from kvgrove's engine and each shared prefix computed once."""

from kvgrove.runtime.extras import require

require("trl", "kvgrove.integrations.trl")

from kvgrove.integrations.trl.trainers import DPOTrainer, GRPOTrainer, RLOOTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "RLOOTrainer"]
