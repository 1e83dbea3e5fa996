"""Readers of text and labelled files, and the memory-mapped corpus that they are stored in."""

from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.text.readers import register_reader
from ernie_mt.tokenization.document import Document

__all__ = ["Document", "Documents", "register_reader"]
