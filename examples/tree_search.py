"""Tree search: grow an answer clause by clause, and follow the clauses that the model is surest of.

Each node is a request of its own. It joins the batch that is running, and finds its path cached.
"""

import asyncio

import kvgrove as kg

QUESTION = "Why do trees lose their leaves in autumn?"
DEPTH, DRAWN, KEPT = 2, 4, 2

engine = kg.AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct")
clause = kg.SamplingParams(
    n=DRAWN, max_tokens=8, stop=[",", "."], include_stop_str_in_output=True, logprobs=0, seed=0
)


async def search(prompt: object, text: str = "", depth: int = 0) -> tuple[float, str]:
    """The best leaf below `prompt`: the sum of its clauses' mean log-probabilities; its text."""
    if depth == DEPTH:
        return 0.0, text
    *_, result = [update async for update in engine.generate(prompt, clause)]
    ranked = sorted(
        ((each.cumulative_logprob / len(each.token_ids), each) for each in result.outputs),
        key=lambda pair: -pair[0],
    )[:KEPT]
    leaves = await asyncio.gather(
        *(
            search(result.prompt_token_ids + each.token_ids, text + each.text, depth + 1)
            for _, each in ranked
        )
    )
    return max((own + below, leaf) for (own, _), (below, leaf) in zip(ranked, leaves, strict=True))


score, answer = asyncio.run(search([{"role": "user", "content": QUESTION}]))
print(f"{QUESTION} {answer!r} ({score:.2f})")
print(f"{engine.stats.hit_rate:.0%} of the prompts' tokens were found in the cache.")
