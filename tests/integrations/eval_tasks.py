"""Tiny tasks for lm-eval, which need nothing from the network."""

import json

import datasets
import lm_eval.evaluator

datasets.config.HF_HUB_OFFLINE = True  # this is its own copy: models can still be downloaded
lm_eval.evaluator.add_env_info = lambda results: None  # which runs pip, for a second each time

QUIZ = [
    ("What colour is grass?", ["green", "purple", "green and purple"], 0),
    ("How many legs has a spider?", ["six legs", "six or seven legs", "eight legs"], 2),
    ("Where do fish live?", ["in the water", "in the trees", "underground"], 0),
]
SHOTS = [("What do bees make?", ["honey", "milk"], 0), ("What melts ice?", ["cold", "heat"], 1)]
TEXTS = [
    "The forester walked through the grove each morning, and counted the young oaks that had come "
    "up since the spring. Some years there were dozens, and in others the deer left him none.",
    "Rain at last.",
]


def write_tasks(folder):
    """`quiz`, `reply` and `prose`."""

    def data(**splits):
        for name, rows in splits.items():
            splits[name] = str(path := folder / f"{len([*folder.iterdir()])}.jsonl")
            path.write_text("\n".join(map(json.dumps, rows)))
        kwargs = {"data_files": splits, "cache_dir": str(folder / "cache")}
        return {"dataset_path": "json", "dataset_kwargs": kwargs, "test_split": "test"}

    def rows(questions):
        return [{"ask": ask, "choices": each, "right": right} for ask, each, right in questions]

    asked = data(test=rows(QUIZ), train=rows(SHOTS))
    asked |= {"fewshot_split": "train", "doc_to_text": "Q: {{ask}}\nA:"}
    tasks = {
        "quiz": asked
        | {"output_type": "multiple_choice", "num_fewshot": 2}
        | {"doc_to_choice": "choices", "doc_to_target": "right"}
        | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
        "reply": asked
        | {"output_type": "generate_until", "num_fewshot": 1}
        | {"doc_to_target": "{{choices[right]}}", "metric_list": [{"metric": "exact_match"}]}
        | {"generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 5}},
        "prose": data(test=[{"text": text} for text in TEXTS])
        | {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        | {"metric_list": [{"metric": "bits_per_byte"}]},
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **task}))
    return folder
