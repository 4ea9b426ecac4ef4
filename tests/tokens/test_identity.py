import copy
import hashlib
import pickle

import pytest
import torch

from gaussiantoken import GaussianTokenizer, InputError
from tests.helpers import make_random_images, make_tiny_tokenizer


def get_codes(tokenizer):
    return tokenizer.quantizer.levels[0].codes


def compute_uncached_id(tokenizer):
    rebuilt = GaussianTokenizer(tokenizer.config)
    rebuilt.load_state_dict(tokenizer.state_dict())
    return rebuilt.token_id


CHANGES = {
    "in-place": lambda tokenizer: get_codes(tokenizer).mul_(2),
    "data": lambda tokenizer: get_codes(tokenizer).data[3].add_(1),
    "data assignment": lambda tokenizer: setattr(get_codes(tokenizer), "data", get_codes(tokenizer) + 1),
    "numpy": lambda tokenizer: get_codes(tokenizer).numpy()[5].fill(7),
    "new buffer": lambda tokenizer: setattr(tokenizer.quantizer.levels[0], "codes", get_codes(tokenizer) + 1),
    "shape codes": lambda tokenizer: tokenizer.shape_codebook.data.mul_(0.5),
    "load": lambda tokenizer: tokenizer.load_state_dict(make_tiny_tokenizer("discrete").state_dict()),
    "assign": lambda tokenizer: tokenizer.load_state_dict(make_tiny_tokenizer("discrete").state_dict(), assign=True),
    "training": lambda tokenizer: tokenizer.train()(make_random_images()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_token_id_follows_the_codebook(change):
    tokenizer = make_tiny_tokenizer("discrete")
    tokens = tokenizer.encode(make_random_images())
    CHANGES[change](tokenizer)
    assert tokens.model_id != tokenizer.token_id == compute_uncached_id(tokenizer)
    with pytest.raises(InputError, match="another model"):
        tokenizer.decode(tokens)


def test_token_id_follows_the_sign_of_zero():
    tokenizer = make_tiny_tokenizer()
    get_codes(tokenizer)[0, 0] = 0.0
    token_id = tokenizer.token_id
    get_codes(tokenizer).data[0, 0] = -0.0
    assert token_id != tokenizer.token_id == compute_uncached_id(tokenizer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tokenizer: pickle.loads(pickle.dumps(tokenizer))])
def test_copies_have_independent_ids(duplicate):
    tokenizer = make_tiny_tokenizer()
    token_id, other = tokenizer.token_id, duplicate(tokenizer)
    assert other.to(torch.bfloat16).token_id == token_id
    get_codes(other).data.add_(1)
    assert token_id == tokenizer.token_id != other.token_id


def test_an_unchanged_codebook_is_hashed_once(monkeypatch):
    tokenizer, calls, sha256 = make_tiny_tokenizer("discrete"), [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda content: calls.append(content) or sha256(content))
    for _ in range(2):
        tokenizer.decode(tokenizer.from_ids(tokenizer.to_ids(tokenizer.encode(make_random_images()))))
    assert len(calls) == 1


def test_compiled_encode_follows_the_codebook_without_recompilation():
    torch.compiler.reset()
    tokenizer, images = make_tiny_tokenizer(), make_random_images()
    encode, decode = (
        torch.compile(method, fullgraph=True, backend="aot_eager") for method in (tokenizer.encode, tokenizer.decode)
    )
    before, expected_before = encode(images), compute_uncached_id(tokenizer)
    decode(encode(images))
    get_codes(tokenizer).data.mul_(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        after = encode(images)
        decoded = decode(after)
    assert before.model_id == expected_before != after.model_id == tokenizer.token_id
    torch.testing.assert_close(decoded, tokenizer.decode(tokenizer.encode(images)))


@pytest.mark.cuda
def test_token_id_follows_the_codebook_across_devices():
    tokenizer = make_tiny_tokenizer()
    token_id = tokenizer.token_id
    assert tokenizer.cuda().token_id == token_id
    get_codes(tokenizer).data.add_(1)
    assert token_id != tokenizer.token_id == tokenizer.cpu().token_id
