import pytest

from tests.engine.tiny import byte_tokenizer, tiny


@pytest.fixture(scope="session")
def llama():
    return tiny("llama")


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path
