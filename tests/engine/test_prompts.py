"""A tokenizer's batches, and text that is far too long."""

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers

import kvgrove as kg
from tests.tiny import END, byte_tokenizer, sampled

TEXTS = ["a grove", "oak<end>", "<end>"]


@pytest.fixture(scope="module")
def llm(llama):
    return kg.LLM(llama, tokenizer=byte_tokenizer(), num_blocks=16)


def padded(side, kind):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, padding_side=side, return_tensors=kind)


def read(llm, prompts):
    return [result.prompt_token_ids for result in llm.generate(prompts, sampled(max_tokens=1))]


@pytest.mark.parametrize("kind", [None, "np", "pt"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_dropped_by_its_mask_and_refused_without(llm, side, kind):
    batch = padded(side, kind)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(3)]
    assert read(llm, batch) == read(llm, rows) == read(llm, TEXTS)
    ids = batch["input_ids"]
    for bare in (ids, list(ids), {"input_ids": ids}):
        with pytest.raises(ValueError, match=r"^prompt 2: .* padding .* attention_mask"):
            llm.generate(bare)


def test_without_a_tokenizer_the_pad_token_is_the_models(llama):
    with pytest.raises(ValueError, match=r"^prompt 1: it begins .* padding"):
        kg.LLM(llama, num_blocks=4).generate([[1, 2], [END, 2]])


@pytest.mark.parametrize("rows", [[[END, 1], [END, 2]], [[END, 1], [2]], [[1, END, 2], [1, 2, 3]]])
def test_other_uses_of_the_pad_token_are_kept(llm, rows):
    assert read(llm, rows) == rows


def test_token_ids_in_a_dict_are_taken_as_they_are(llm):
    rows = [[1, 2], [END, 2]]
    assert read(llm, [{"prompt_token_ids": row} for row in rows]) == rows


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "must have the shape of input_ids"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1], [0]]}, "prompt 1: it is empty"),
        ({"input_ids": [1], "pixel_values_videos": [0]}, "got pixel_values_videos"),
        ({"input_ids": [1], "pixel_values": [0]}, "prompt 0: it has images"),
        ([{"input_ids": [[1], [2]]}], "prompt 0: its input_ids must be one row, got 2"),
        (7, "prompts must be a list"),
    ],
    ids=range(6),
)
def test_a_bad_batch_is_named(llm, prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llm.generate(prompts)


@pytest.mark.parametrize("call", ["generate", "chat"])
@pytest.mark.parametrize("word", ["a grove ", " "])
def test_a_huge_prompt_is_refused_from_its_start(llm, call, word, monkeypatch):
    tokenizer, seen = llm.get_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: seen.append(text) or encode(text, **options)
    )
    with pytest.raises(ValueError, match=r"^prompt 0: its 5,000,0.* a context of 256 tokens"):
        getattr(llm, call)(word * (5_000_000 // len(word)))
    assert 0 < sum(map(len, seen)) < 100_000


def test_a_long_text_of_few_tokens_is_taken(llama):
    core = Tokenizer(models.BPE({"?": 0, "a": 1, " ": 2}, [], unk_token="?", fuse_unk=True))
    core.normalizer = normalizers.Replace("-", "")
    core.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    count = 80_000
    texts = ["z" * count, "a" * 255 + "-" * count, " " * count + "<mask>"]
    assert read(kg.LLM(llama, tokenizer=tokenizer, num_blocks=16), texts) == [[0], [1] * 255, [3]]
