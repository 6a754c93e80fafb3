"""Small traces in both formats."""

import json

MOONCAKE = [
    {"timestamp": 5, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]},
    {"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [0, 3]},
    {"timestamp": 9, "input_length": 1536, "output_length": 0, "hash_ids": [0, 1, 4]},
]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_mooncake(folder, name="trace.jsonl"):
    (folder / name).write_text(as_lines(MOONCAKE))
    return folder / name


def write_ragpulse(folder, passages=(2, 1)):
    tables = {
        "1_sys_prompt": [{"sys_prompt_id": 1, "token_length": 20}],
        "2_passages": [{"passage_id": n, "token_length": 10 * n} for n in (1, 2)],
        "3_history": [{"history_id": 1, "token_length": 3}],
        "4_user_input": [{"user_input_id": 1, "token_length": 5}],
        "5_web_search": [{"web_search_id": 1, "token_length": 4}],
    }
    ids = {"user_input": [1], "web_search": [1], "history": [1], "sys_prompt": [1]}
    tables["0_trace"] = [
        {"timestamp": stamp, "output_length": 2, "hash_ids": ids | {"passages_ids": chosen}}
        for stamp, chosen in (("100", passages), ("20", [1]))
    ]
    for name, records in tables.items():
        (folder / f"{name}.jsonl").write_text(as_lines(records))
    return folder / "0_trace.jsonl"
