"""These download two small models."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers

import kvgrove as kg

STORY = "The old forester walked through the grove every morning, and"
PROMPTS = [f"{STORY} he counted", f"{STORY} one day she saw", "1, 2, 3,"]
NEW_TOKENS = 10


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_greedy_tokens_equal_transformers_cold_cached_and_preempted(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        whole = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        tokens = whole[0, inputs.input_ids.shape[1] :].tolist()
        expected.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))

    def run(llm):
        results = llm.generate(PROMPTS, kg.SamplingParams(temperature=0, max_tokens=NEW_TOKENS))
        assert [(r.outputs[0].token_ids, r.outputs[0].text) for r in results] == expected
        return [result.num_cached_tokens for result in results]

    roomy, tight = kg.LLM(model, block_size=4), kg.LLM(model, block_size=4, num_blocks=10)
    assert run(roomy) == [0, 12, 0]
    assert min(run(roomy)) >= 4
    run(tight)
    assert tight.stats.preemptions > 0


def test_the_tree_search_example_finds_its_paths_cached():
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tree_search.py"))
    assert "tree" in found["answer"].lower()
    assert found["engine"].stats.cached_tokens == 2 * 32  # the question, for two of its clauses


def test_the_best_of_n_example_finds_the_answer(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "best_of_n.py"))
    assert "Paris" in capsys.readouterr().out
