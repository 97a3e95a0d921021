"""Array operations that know no model.

Axes: B batch, T new tokens, S cache slots, K draft length, D width, V vocabulary, W a drafter's
vocabulary, H query heads, G key-value heads, E head width, F taps, A anchors, N nodes of a tree.
"""
