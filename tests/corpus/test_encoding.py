import random
import tracemalloc

from ernie_mt.corpus.builder import encoding
from ernie_mt.corpus.store.corpus import hash_content


def test_hash_text_with_small_parts_matches_hash_of_collapsed_text(monkeypatch):
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 3)
    rng = random.Random(0)
    for length in list(range(20)) * 50:
        text = "".join(rng.choices("a雨 \n\u3000", k=length))
        assert encoding.hash_text(text) == hash_content(" ".join(text.split()).encode())


def test_hash_text_with_long_text_allocates_less_than_its_size():
    text = "ka lo " * 500_000
    tracemalloc.start()
    try:
        encoding.hash_text(text)
        assert tracemalloc.get_traced_memory()[1] < len(text)
    finally:
        tracemalloc.stop()
