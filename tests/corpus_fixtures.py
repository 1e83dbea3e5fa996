"""Rewrites prepared corpora for tests."""

import json


def convert_to_version_1(directory):
    """Rewrite the corpus in place as version 0.1.0 stored it, and return its directory."""
    info = json.loads((directory / "corpus.json").read_text())
    del info["checksum"], info["tokenizer_digest"]
    for name in ("sketches", "validation", "held_out", "checksums"):
        del info["arrays"][name]
        (directory / f"{name}.bin").unlink()
    (directory / "candidates.bin").rename(directory / "held_out.bin")
    arrays = info["arrays"].items()
    info["arrays"] = {name.replace("candidates", "held_out"): array for name, array in arrays}
    (directory / "corpus.json").write_text(json.dumps(info | {"format_version": 1}))
    return directory
