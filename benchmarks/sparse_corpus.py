"""Builds very large corpora in sparse files."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np

from ernie_mt.corpus.store.integrity import BLOCK_BYTES, iterate_checksums
from ernie_mt.corpus.store.schema import write_info
from ernie_mt.corpus.store.shingles import SKETCH_SIZE

BLANK_TOKENS = 4096


def prepend_blank_documents(corpus: Path, token_count: int, output_directory: Path) -> int:
    """Copy `corpus` behind `token_count` tokens of id 0. Return the number of documents added."""
    shutil.copytree(corpus, output_directory)
    info = json.loads((corpus / "corpus.json").read_text())
    del info["format_version"], info["checksum"], info["arrays"]["checksums"]
    document_count = token_count // BLANK_TOKENS
    blank_indices = np.arange(document_count)
    gaps = {"tokens": token_count, "flags": token_count, "sketches": document_count * SKETCH_SIZE}
    gaps["field_ends"] = document_count * len(info["text_fields"])
    prefixes = {
        "sentences": blank_indices * BLANK_TOKENS,
        "documents": blank_indices,
        "hashes": blank_indices + 2**62,
    }
    shifts = {"sentences": token_count}
    shifts |= dict.fromkeys(["documents", "candidates", "validation", "held_out"], document_count)
    checksums = []
    for name, array_info in info["arrays"].items():
        path = output_directory / f"{name}.bin"
        values = np.fromfile(path, array_info["dtype"])
        gap_bytes = gaps.get(name, 0) * values.itemsize
        with path.open("wb") as file:
            file.seek(gap_bytes)
            for part in (prefixes.get(name, []), values + shifts.get(name, 0)):
                file.write(np.asarray(part, values.dtype).tobytes())
            array_info["length"] = file.tell() // values.itemsize
        blank_block_count = gap_bytes // BLOCK_BYTES
        checksums += [zlib.crc32(bytes(BLOCK_BYTES))] * blank_block_count
        checksums += iterate_checksums(path, blank_block_count * BLOCK_BYTES)
    np.array(checksums, "<u4").tofile(output_directory / "checksums.bin")
    info["arrays"]["checksums"] = {"dtype": "<u4", "length": len(checksums)}
    write_info(output_directory / "corpus.json", info)
    return document_count
