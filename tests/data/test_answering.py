import numpy as np
import pytest

import specjax
from specjax.data.answering import write_corpus
from specjax.data.corpus import digest, load_corpus
from specjax.data.features import FeatureCache
from specjax.data.hidden_states import FromDecoder
from specjax.data.layout import JOURNAL
from specjax.io.files import exclusive
from specjax.settings import Decoding, Sampling
from tests import tiny

PROMPTS = [[n, n + 1, 7] * (1 + n % 3) for n in range(70)]
DECODING = Decoding(8, Sampling(temperature=1))


def write(target, folder, prompts=PROMPTS, decoding=DECODING, **options):
    return write_corpus(target, prompts, folder, decoding, taps=(0, 1), concurrency=5, **options)


@pytest.fixture(scope="module")
def whole(target, tmp_path_factory):
    return write(target, tmp_path_factory.mktemp("whole"))


def test_the_corpus_keeps_the_targets_tokens(target, whole):
    answers = specjax.generate_many(target, None, PROMPTS, max_new_tokens=8, temperature=1)
    expected = [(p + a.token_ids, len(p)) for p, a in zip(PROMPTS, answers, strict=True)]
    assert [(tokens.tolist(), n) for tokens, n in whole.samples] == expected


def test_a_stopped_run_keeps_its_answers_and_resumes_to_the_same_corpus(target, whole, tmp_path):
    def interrupt(task, done, total):
        if done == 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(target, tmp_path, progress=interrupt)
    assert len(load_corpus(tmp_path).samples) == 32
    with (tmp_path / JOURNAL).open("a") as journal:
        journal.write("\n[69, 12")  # As a kill would leave it.
    notes = []
    assert digest(write(target, tmp_path, announce=notes.append).samples) == digest(whole.samples)
    assert notes == ["50 of 70 prompts are answered already."]


def test_prompts_can_be_appended(target, whole, tmp_path):
    write(target, tmp_path, PROMPTS[:40])
    assert digest(write(target, tmp_path).samples) == digest(whole.samples)


def test_other_prompts_settings_or_a_second_writer_are_refused(target, whole):
    with pytest.raises(specjax.UserError, match="answers other prompts"):
        write(target, whole.folder, [[9, 9], *PROMPTS[1:]])
    with pytest.raises(specjax.UserError, match="max_new_tokens was 8 and is now 9"):
        write(target, whole.folder, decoding=Decoding(9, DECODING.sampling))
    with exclusive(whole.folder), pytest.raises(specjax.UserError, match="Another command"):
        write(target, whole.folder)
    assert digest(load_corpus(whole.folder).samples) == digest(whole.samples)


def test_recorded_and_recomputed_features_are_the_targets_taps(target, whole):
    assert not FeatureCache(whole.folder, target, (1,)).missing(whole)
    other = FeatureCache(whole.folder, target, (2, 0))
    other.fill(other.missing(whole), FromDecoder(target, (2, 0)))
    tokens = whole.samples[40].tokens
    for taps in [(1,), (2, 0), (3,)]:
        cached = FeatureCache(whole.folder, target, taps).index(whole)[40].read()
        exact = tiny.forward(target, tokens[:-1], (*taps, 3))[1]
        np.testing.assert_allclose(np.float32(cached), exact, rtol=2**-8, atol=1e-5)
