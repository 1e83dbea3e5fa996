"""The stateless shuffle of passages."""

import pytest

from ernie_mt.batching import shuffle
from ernie_mt.batching.shuffle import Shuffle, permute_index, unpack_passage
from ernie_mt.corpus.documents import Documents


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_permute_index_over_range_is_bijective(size):
    assert sorted(permute_index(index, size, "key") for index in range(size)) == list(range(size))


@pytest.fixture(scope="module", params=[1, 3])
def shard_count(request):
    return request.param


@pytest.fixture(scope="module")
def small_block_shuffle(shard_count, corpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "BLOCK_TOKENS", 100)
        return Shuffle(Documents(corpus), 62, "key", shard_count)


@pytest.fixture(scope="module")
def epochs(small_block_shuffle):
    """The spans of the first two epochs, in shuffled order."""
    buffer_count, spans = small_block_shuffle.buffers_per_epoch, ([], [])
    for index in range(2 * buffer_count):
        rows = small_block_shuffle.build_buffer(index)
        spans[index // buffer_count].extend(unpack_passage(row).span for row in rows)
    return spans


def test_shuffle_buffer_count_is_multiple_of_shard_count(small_block_shuffle, shard_count):
    assert small_block_shuffle.buffers_per_epoch > 1
    assert small_block_shuffle.buffers_per_epoch % shard_count == 0


def test_shuffle_epoch_covers_each_token_once(epochs, corpus):
    starts, stops = zip(*sorted(epochs[0]), strict=True)
    assert [*starts, len(corpus.tokens)] == [0, *stops]


def test_shuffle_epoch_is_not_in_corpus_order(epochs):
    assert epochs[0] != sorted(epochs[0])


def test_shuffle_next_epoch_reorders_same_passages(epochs):
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1])
