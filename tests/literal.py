"""R-Bind as the paper prints it: slow loops over one image, sharing no code with the pack."""

import torch

FLOOR = 1e-8


def distribution(v):
    v = v / v.sum() + FLOOR
    return v / v.sum()


def kl(p, q):  # Eq. 3
    return (p * (p / q).log()).sum()


def D(p, q):  # Eq. 2
    p, q = distribution(p), distribution(q)
    return (kl(p, q) + kl(q, p)) / 2


def averaged(A, words):
    return torch.stack([A[:, t] for t in {t for word in words for t in word.positions}]).mean(0)


def focus(A, h, w, targets):  # Eq. 5
    cells = [(i, j) for i in range(h) for j in range(w)]
    W = A.new_tensor([[abs(i - p) + abs(j - q) for p, q in cells] for i, j in cells])
    rows = torch.stack([distribution(row) for row in A])
    A_w = (W / W.sum(1, keepdim=True)) @ rows
    spread = sum(D(A[x], A_w[x]) for x in range(h * w)) / (h * w)
    return -spread - min(averaged(A, entity).max() for entity in targets.entities)


def attribute(A, targets):  # Eq. 9, 11, 12
    total = A.new_zeros(())
    for e_i, a_i in targets.attributes:
        entity, words = averaged(A, targets.entities[e_i]), averaged(A, a_i)
        total = total + max(D(entity, averaged(A, [word])) for word in a_i)
        distances = []
        for e_j, a_j in targets.attributes:
            if e_i != e_j and {w.text.lower() for w in a_i} != {w.text.lower() for w in a_j}:
                other, its = averaged(A, targets.entities[e_j]), averaged(A, a_j)
                distances += [D(entity, other), D(entity, its), D(other, words), D(words, its)]
        if distances:
            total = total - sum(distances) / len(distances)
    return total


def relation(A, targets):  # Eq. 13, 14, 15
    E = [averaged(A, entity) for entity in targets.entities]
    total = A.new_zeros(())
    for s_i, r_i, o_i, _ in targets.relations:
        words = [averaged(A, [word]) for word in r_i]
        total = total + max(D(E[s_i], word) + D(word, E[o_i]) for word in words)
        distances = []
        for s_j, r_j, o_j, _ in targets.relations:
            same_words = [w.text.lower() for w in r_i] == [w.text.lower() for w in r_j]
            if s_i != s_j and o_i != o_j and not same_words:
                R_i, R_j = averaged(A, r_i), averaged(A, r_j)
                distances += [D(E[s_i], R_j), D(E[o_i], R_j), D(E[s_j], R_i), D(E[o_j], R_i)]
                distances += [D(E[s_i], E[s_j]), D(E[o_i], E[o_j])]
        apart = D(E[s_i], E[o_i])
        total = total - (min(apart, sum(distances) / len(distances)) if distances else apart)
    return total


def losses(attention, targets):
    """The three losses of one image's attention (h, w, T)."""
    h, w, _ = attention.shape
    A = attention.flatten(0, 1)
    return torch.stack([focus(A, h, w, targets), attribute(A, targets), relation(A, targets)])


def forward(run, reads, layout=None):
    """A whole forward pass with full softmax matrices: the output and A (B, positions, T).

    run(options) calls the model. reads(options, number, positions) says whether to read the
    numbered text attention. A joint one has a layout: its length, its text and image slices.
    """
    maps, seen = [], []

    def attend(_, q, k, v, heads, mask=None, *, transformer_options, skip_reshape=False, **kwargs):
        assert mask is None
        if not skip_reshape:
            q, k, v = (t.reshape(len(t), t.shape[1], heads, -1).transpose(1, 2) for t in (q, k, v))
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        if k.shape[2] == (layout[0] if layout else 77):
            text = weights[:, :, layout[2], layout[1]] if layout else weights
            if reads(transformer_options, len(seen), text.shape[2]):
                maps.append(text.mean(1))
            seen.append(text)
        return (weights @ v).transpose(1, 2).flatten(2)

    out = run({"optimized_attention_override": attend})
    return out, torch.stack(maps).mean(0)
