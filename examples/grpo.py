"""GRPO on a CPU: teach SmolLM2 to answer questions on a table with the value alone, in minutes."""

import random
import tempfile

from datasets import Dataset
from trl import GRPOConfig

from kvgrove.integrations.trl import GRPOTrainer  # the one line that differs from TRL's own

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn"]
CITIES = ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Berlin", "Madrid"]


def problem(rng: random.Random) -> dict[str, object]:
    homes = dict(zip(NAMES, rng.sample(CITIES, len(NAMES)), strict=True))
    facts = " ".join(f"{name} lives in {city}." for name, city in homes.items())
    name = rng.choice(NAMES)
    question = f"{facts} Which city does {name} live in? Answer with one word."
    return {"prompt": [{"role": "user", "content": question}], "city": homes[name]}


def brief_and_right(
    completions: list[list[dict[str, str]]], city: list[str], **_: object
) -> list[float]:
    """1 for the city alone, less for each other word, and 0 without the city."""
    answers = [messages[0]["content"] for messages in completions]
    return [
        1 / len(answer.split()) if right in answer else 0.0
        for answer, right in zip(answers, city, strict=True)
    ]


rng = random.Random(0)
with tempfile.TemporaryDirectory() as folder:
    trainer = GRPOTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        brief_and_right,
        GRPOConfig(
            folder,
            max_steps=20,
            learning_rate=2e-5,
            num_generations=8,
            per_device_train_batch_size=16,
            max_completion_length=8,
            use_cpu=True,
            bf16=False,
            logging_steps=4,
            save_strategy="no",
            report_to="none",
        ),
        Dataset.from_list([problem(rng) for _ in range(40)]),
    )
    trainer.train()

for log in trainer.state.log_history[:-1]:
    saved = log["sharing/tokens_saved"]
    print(f"Step {log['step']}: reward {log['reward']:.2f}, with {saved:.0%} of the tokens saved")
