"""The obvious, slow way to the distribution that sampling should follow."""

import numpy as np
import scipy.special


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
