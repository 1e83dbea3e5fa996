"""The one way to write to `--out`: nothing but ernie-mt's own output of the same kind is lost."""

from ernie_mt.outputs.claims import claim_directory, open_output_file, stage_output
from ernie_mt.outputs.ownership import OutputKind
from ernie_mt.outputs.staging import stage_directory

__all__ = ["OutputKind", "claim_directory", "open_output_file", "stage_directory", "stage_output"]
