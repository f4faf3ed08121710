"""The gated delta rule in 16 bits, with its state in fp32. `models/layers/delta_rule.py` defines it.

For one chunk of one value head, with a token in each row, `S` the state at its start and `G` the running sum of the
decay's logarithm:

    D = exp(G[i] - G[j]) for j <= i         e = exp(G)         d = exp(G[last] - G)
    T = inverse(I + below the diagonal(beta * D * K K')) diag(beta)         P = D * Q K'
    U = T (V - e * K S)         O = e * Q S + P U         next S = e[last] S + K' (d * U)

`T` and `P` do not depend on the state, so all chunks make them at once, and they are kept for the backward pass.
"""
