import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from smallforge.models.ngram.head import NgramHead

TEXTS = st.lists(st.integers(0, 4), min_size=2, max_size=30)


def head_and_states(reach, length):
    torch.manual_seed(0)
    return NgramHead(4, 5, 0, 1, reach, 3, neural_cache=True).eval(), torch.randn(1, length, 4)


@given(TEXTS, st.integers(1, 12))
@torch.no_grad()
def test_it_weighs_earlier_followers_by_the_similarity_of_their_states(text, reach):
    head, states = head_and_states(reach, len(text))
    head.gate_out[-1, -1] = 50
    found = head.blend(states, torch.tensor([text]), None)[0].exp()
    assert_close(found[0], torch.full((5,), 0.2), atol=1e-4, rtol=0)  # nothing came before
    for at in range(1, len(text)):
        earlier = list(range(max(at - reach, 0), at))
        shares = (12 * F.cosine_similarity(states[0, earlier], states[0, at, None])).softmax(0)
        followers = torch.tensor([text[each + 1] for each in earlier])
        assert_close(found[at], torch.zeros(5).index_add(0, followers, shares))


@given(TEXTS, st.integers(1, 29))
@torch.no_grad()
def test_reading_in_pieces_gives_the_same_probabilities(text, cut):
    (head, states), ids, state = head_and_states(8, len(text)), torch.tensor([text]), {}
    head.gate_in.normal_(), head.gate_out.normal_(std=0.2)
    pieces = zip(states.split(cut, dim=1), ids.split(cut, dim=1), strict=True)
    found = torch.cat([head.blend(*piece, state) for piece in pieces], dim=1).exp()
    assert_close(found, head.blend(states, ids, None).exp())
    assert_close(found.sum(dim=2), torch.ones(1, len(text)))
