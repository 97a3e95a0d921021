"""Array operations that know no model, behind one back end.

Axes: B batch rows, T new tokens, S cache positions, K draft length, D width, V vocabulary, W a
drafter's vocabulary, H query heads, G key-value heads, E head width, F layers whose hidden states
are read, A anchors, N nodes of a tree, P pages.
"""
