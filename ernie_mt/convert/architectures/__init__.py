"""One adapter for each external architecture. Importing a module registers its adapters."""

from ernie_mt.convert.architectures import bert, distilbert, electra, modernbert, roberta  # noqa: F401
