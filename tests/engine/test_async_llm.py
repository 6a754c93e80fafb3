import asyncio
import pickle
import threading
from itertools import pairwise

import pytest
import torch

import kvgrove as kg
from tests.tiny import (
    byte_tokenizer,
    holds_nothing,
    own_logits,
    random_tokens,
    sampled,
    tiny,
    token_ids,
)

COMMON = random_tokens(21)
PROMPTS = [COMMON + random_tokens(3, 1), [5], COMMON]


async def last(stream):
    return [result async for result in stream][-1]


class Gate:
    """Holds the engine before each step, so that a test decides what happens between two."""

    def __init__(self, engine):
        self._steps, self.rows = threading.Semaphore(0), []
        runner = engine._engine.runner
        forward = runner.forward

        def gated(work):
            assert self._steps.acquire(timeout=60)
            self.rows.append(len(work.samples))
            return forward(work)

        runner.forward = gated

    def allow(self, steps=10_000):
        self._steps.release(steps)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("num_blocks", [9, 99])
def test_requests_get_what_llm_gives(place, num_blocks):
    llama = tiny("llama").to(place)
    settings = {"tokenizer": byte_tokenizer(), "block_size": 4, "num_blocks": num_blocks}
    params = sampled(n=3, logprobs=1, prompt_logprobs=0, presence_penalty=1, stop=["a", "E"])
    engine = kg.AsyncLLM(llama, **settings)

    async def main():
        return await asyncio.gather(*(last(engine.generate(each, params)) for each in PROMPTS))

    expected = kg.LLM(llama, **settings).generate(PROMPTS, params)
    for _ in range(2):  # each with an event loop of its own
        results = asyncio.run(main())
        assert token_ids(results) == token_ids(expected)
        assert [len(each.prompt_logprobs) for each in results] == list(map(len, PROMPTS))
        assert [each.text for each in results[0].outputs] == [o.text for o in expected[0].outputs]


def test_text_only_grows_and_never_shows_part_of_a_stop_or_of_a_character(llama):
    engine = kg.AsyncLLM(llama, tokenizer=byte_tokenizer(), num_blocks=8)
    gate, text = Gate(engine), kg.StructuredOutputsParams(choice=["é STAY STOP!"])

    async def main():
        texts = []
        gate.allow(2)
        params = sampled(max_tokens=30, stop="STOP", structured_outputs=text, logprobs=0)
        async for result in engine.generate([1], params):
            (output,) = result.outputs
            assert result.finished == (output.finish_reason is not None)
            assert output.cumulative_logprob == pytest.approx(sum(output.token_logprobs))
            spelled = "".join(entry.decoded_token for (entry,) in map(dict.values, output.logprobs))
            assert "é STAY STOP".startswith(spelled)
            assert spelled.startswith(output.text)
            texts.append(pickle.loads(pickle.dumps(output)).text)
            gate.allow(1)
        return texts

    texts = asyncio.run(main())
    assert [*dict.fromkeys(texts)] == ["", "é", "é ", "é STA", "é STAY", "é STAY "]
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))


def test_a_prompt_is_taken_as_it_was_when_the_request_began(llama):
    engine = kg.AsyncLLM(llama, tokenizer=byte_tokenizer(), num_blocks=8)
    chat, tokens, held = [{"role": "user", "content": "Hi"}], [1, 2], threading.Event()
    engine._worker._thread.submit(held.wait, 60)

    async def main():
        prompts = [chat, {"messages": chat}, {"prompt_token_ids": tokens}]
        tasks = [asyncio.create_task(last(engine.generate(each))) for each in prompts]
        await asyncio.sleep(0)
        chat[0]["content"] = "Bye"
        chat.append({"role": "assistant", "content": "Later"})
        tokens.append(3)
        held.set()
        return await asyncio.gather(*tasks)

    results = asyncio.run(main())
    assert [each.prompt for each in results[:2]] == ["user: Hi<end>assistant:"] * 2
    assert results[2].prompt_token_ids == [1, 2]


@pytest.mark.parametrize("how", ["break", "cancel"])
def test_a_request_joins_a_running_batch_and_one_that_is_left_ends(llama, how):
    engine = kg.AsyncLLM(llama, num_blocks=99)
    gate = Gate(engine)

    async def leave(started, leaving):
        async for _ in engine.generate(COMMON, sampled(n=2, max_tokens=200)):
            started.set()
            await leaving.wait()
            break

    async def main():
        started, leaving = asyncio.Event(), asyncio.Event()
        first = asyncio.create_task(leave(started, leaving))
        gate.allow(2)
        await started.wait()
        second = engine.generate([5], sampled(max_tokens=20))
        asyncio.get_running_loop().call_soon(gate.allow, 4)
        await anext(second)
        leaving.set() if how == "break" else first.cancel()
        await asyncio.wait([first])
        await asyncio.sleep(0.01)  # for asyncio to close the generator
        gate.allow()
        result = await last(second)
        await engine.wake_up()  # which waits until the engine is idle
        return result

    assert len(asyncio.run(main()).outputs[0].token_ids) == 20
    assert max(gate.rows) == 3
    assert engine.stats.generated_tokens < 40
    assert holds_nothing(engine)


def test_a_failure_ends_its_own_request_and_keeps_the_cache():
    model = tiny("llama")
    model.model.embed_tokens.weight.data[300] = torch.nan
    engine = kg.AsyncLLM(model, num_blocks=99)

    async def main():
        prompts = [COMMON, [*COMMON, 300], [], [[1], [2]], COMMON]
        streams = (last(engine.generate(each, sampled(n=2))) for each in prompts)
        results = await asyncio.gather(*streams, return_exceptions=True)
        return *results, await last(engine.generate(COMMON, sampled(n=2)))

    good, broken, empty, two, same, later = asyncio.run(main())
    assert "prompt 1: the model's logits are not finite" in str(broken)
    assert [str(each)[-5:] for each in (empty, two)] == ["got 0", "got 2"]
    assert token_ids([good, same, later]) == token_ids([good]) * 3
    assert later.num_cached_tokens == 16


def test_a_request_that_joins_after_an_update_gets_the_new_model():
    model = tiny("llama")
    engine = kg.AsyncLLM(model, num_blocks=99)
    gate = Gate(engine)

    async def main():
        first = engine.generate(COMMON, sampled(max_tokens=12, logprobs=0))
        gate.allow(2)
        await anext(first)
        model.model.layers[0].self_attn.v_proj.weight.data *= -1
        asyncio.get_running_loop().call_soon(gate.allow)
        return await last(engine.generate(COMMON, sampled(logprobs=0))), await last(first)

    for result in asyncio.run(main()):
        (output,) = result.outputs
        row = own_logits(model, COMMON + output.token_ids[:-1])[-1].log_softmax(0)
        assert output.token_logprobs[-1] == pytest.approx(
            row.tolist()[output.token_ids[-1]], abs=2e-4
        )


def test_a_reset_comes_between_earlier_and_later_requests(llama):
    engine = kg.AsyncLLM(llama, num_blocks=99)

    async def main():
        before, after = (last(engine.generate(COMMON, sampled())) for _ in range(2))
        return await asyncio.gather(before, engine.reset_prefix_cache(), after)

    assert asyncio.run(main())[2].num_cached_tokens == 0


def test_the_callers_use_of_the_tokenizer_cuts_no_prompt(llama):
    engine = kg.AsyncLLM(llama, tokenizer=byte_tokenizer(), num_blocks=8)
    asyncio.run(last(engine.generate("a", sampled(max_tokens=1))))
    engine.get_tokenizer()("a", truncation=True, max_length=2)
    assert engine._engine.tokenizer.backend_tokenizer.truncation is None


def test_a_fault_in_a_step_reaches_every_request_and_the_engine_goes_on(llama, monkeypatch):
    engine = kg.AsyncLLM(llama, num_blocks=8)

    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(engine._engine.runner, "draw", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await last(engine.generate([1]))
        await engine.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            await last(engine.generate([1]))
        await engine.wake_up()
        return await last(engine.generate([1], sampled()))

    assert len(asyncio.run(main()).outputs[0].token_ids) == 8


def test_earlier_results_stay_as_they_were_when_the_last_is_edited(llama):
    async def main():
        gate, results = Gate(engine := kg.AsyncLLM(llama, num_blocks=8)), []
        gate.allow(2)
        async for result in engine.generate([1, 2, 3], sampled(logprobs=0)):
            results.append(result.outputs[0])
            gate.allow()
        return results[0], results[-1]

    first, final = asyncio.run(main())
    drawn = final.token_ids[:]
    final.token_ids.clear(), final.logprobs.clear()
    assert (first.token_ids, len(first.token_logprobs)) == (drawn[:1], 1)
