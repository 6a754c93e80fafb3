"""GRPO on a CPU, in minutes: teach SmolLM2 to look an answer up in its prompt, and then stop."""

import random
import tempfile

from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig

from kvgrove.integrations.trl import GRPOTrainer  # the one line that differs from TRL's own

NAMES = ["Ada", "Ben", "Eva", "Tom"]
CITIES = ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Berlin", "Madrid"]


def problem(rng: random.Random) -> dict[str, str]:
    homes = dict(zip(NAMES, rng.sample(CITIES, len(NAMES)), strict=True))
    facts = " ".join(f"{name} lives in {city}." for name, city in homes.items())
    name = rng.choice(NAMES)
    return {"prompt": f"{facts}\nWhere does {name} live?\nCity:", "city": homes[name]}


def right_and_brief(completions: list[str], city: list[str], **_: object) -> list[float]:
    """A third each for naming a city, for the right one, and for saying nothing else."""
    return [
        (any(each in text for each in CITIES) + (right in text) + (right == text.strip())) / 3
        for text, right in zip(completions, city, strict=True)
    ]


class Progress(PrinterCallback):
    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "reward" in logs:
            print(f"Reward {logs['reward']:.2f}, tokens saved {logs['sharing/tokens_saved']:.0%}")


rng = random.Random(0)
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=20,
        learning_rate=2e-5,
        num_generations=8,
        per_device_train_batch_size=16,
        max_completion_length=3,
        use_cpu=True,
        bf16=False,
        logging_steps=4,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    problems = Dataset.from_list([problem(rng) for _ in range(40)])
    trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", right_and_brief, config, problems)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Progress)
    trainer.train()
