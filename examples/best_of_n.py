"""Best of n: draw 16 answers to each question, and keep the one that the model is surest of."""

import kvgrove as kg

QUESTIONS = ["What is the capital of France?", "Which planet is the largest?"]

llm = kg.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
chats = [[{"role": "user", "content": f"{question} Answer briefly."}] for question in QUESTIONS]
params = kg.SamplingParams(n=16, temperature=0.8, max_tokens=12, logprobs=0, seed=0)

for question, result in zip(QUESTIONS, llm.generate(chats, params), strict=True):
    best = max(result.outputs, key=lambda each: each.cumulative_logprob / len(each.token_ids))
    print(f"{question} {best.text!r}")
print(f"Sharing saved {llm.stats.reads_saved:.0%} of the KV reads.")
