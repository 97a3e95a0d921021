"""The obvious, slow way to the distribution that sampling should follow."""

import llguidance
import numpy as np
import scipy.special
import tokenizers


def sorted_distribution(logits, sampling):
    logits = np.float64(logits)
    order = np.argsort(-logits, kind="stable")
    law = np.zeros_like(logits)
    if sampling.greedy:
        law[order[0]] = 1
        return law
    order = order[: sampling.top_k or None]
    shares = scipy.special.softmax(logits[order] / sampling.temperature)
    shares *= shares >= sampling.min_p * shares[0]
    shares /= shares.sum()
    kept = np.cumsum(shares) - shares < sampling.top_p
    law[order[kept]] = shares[kept] / shares[kept].sum()
    return law


def slow_penalties(logits, penalties, prompt, answer):
    logits = np.array(logits, np.float64)
    for token in range(len(logits)):
        logits[token] += penalties.biases.get(token, 0)
        if token in prompt or token in answer:
            logits[token] /= penalties.repetition_penalty ** np.sign(logits[token])
        logits[token] -= penalties.frequency_penalty * answer.count(token)
        logits[token] -= penalties.presence_penalty * (token in answer)
    return logits


def tiny_grammar(regex):
    """Over the tokens a, b, c and d, and an end token."""
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2, "d": 3}, []))
    letters.decoder = tokenizers.decoders.ByteLevel()
    letters.add_special_tokens(["</s>"])
    tokenizer = llguidance.LLTokenizer(letters.to_str(), eos_token=4)
    return llguidance.LLMatcher(
        tokenizer, llguidance.LLMatcher.grammar_from_regex(regex), log_level=0
    )


def slow_allowed(grammar, answer, vocabulary=5):
    """[V]: which tokens may follow, by trying each."""
    return np.array(
        [grammar.deep_copy().consume_tokens([*answer, own]) for own in range(vocabulary)]
    )
