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
    kept = np.cumsum(shares) - shares < sampling.top_p
    law[order[kept]] = shares[kept] / shares[kept].sum()
    return law
