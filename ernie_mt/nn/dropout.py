"""Dropout whose masks depend only on a fed seed, so a resumed or recomputed step repeats them."""

import numpy as np
import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value, take_rows
from ernie_mt.batching.dropout import DropoutSite
from ernie_mt.batching.tiles import TilePlan

_BITS_BY_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)  # [256, 8]


class Dropout:
    """The dropout of one program. Each call is a site, and sites are numbered from 1.

    Args:
        seed: [1] int32. None disables dropout.
        fed_masks: Whether `batching.dropout` draws the masks, rather than Paddle's operator.

    Attributes:
        sites: The site and tile group of each fed mask, by the name of its feed.
    """

    def __init__(self, seed: Value | None = None, fed_masks: bool = False) -> None:
        self._seed, self._fed_masks = seed, fed_masks
        self.site_count = 0
        self.sites: dict[str, tuple[DropoutSite, int]] = {}
        self._feeds: dict[str, Value] = {}
        self._mask_tables: dict[float, Value] = {}  # By rate: the 8 mask values of each byte.

    def apply_to_states(self, x: Value, rate: float, rows: Value | None = None) -> Value:
        """Return dropout of `x`: [tokens, width], or only the tokens with the indices `rows`."""
        if self._seed is None or rate == 0:
            return x
        if not self._fed_masks:
            return self._apply_operator(x, rate)
        self.site_count += 1
        width = x.shape[1]
        padding = -width % 8  # A token's mask is a whole number of bytes.
        site = DropoutSite(self.site_count, rate, width)
        mask = self._unpack_mask(site, 0).reshape([-1, width + padding])
        if padding:
            mask = mask[:, :width]
        return x * (mask if rows is None else take_rows(mask, rows))

    def apply_to_attention(
        self, weights: list[Value], rate: float, plan: TilePlan, head_count: int
    ) -> list[Value]:
        """Return dropout of `weights`: [heads, tiles, queries, keys] for each group of `plan`."""
        if self._seed is None or rate == 0:
            return weights
        if not self._fed_masks:
            return [self._apply_operator(x, rate) for x in weights]
        self.site_count += 1
        site = DropoutSite(self.site_count, rate, head_count, plan)
        outputs = []
        for group_index, x in enumerate(weights):
            mask = self._unpack_mask(site, group_index).reshape([-1])
            outputs.append(x * mask[: paddle.numel(x)].reshape(paddle.shape(x)))
        return outputs

    def create_flash_site(self, rate: float) -> tuple[Value, float]:
        """Return flash attention's [2] seed and offset, which are on the host, and its rate."""
        if self._seed is None or rate == 0:
            return paddle.full([2], 0, "int64", device=paddle.CPUPlace()), 0.0
        return self._create_site_seed().cast("int64").expand([2]), rate

    def _apply_operator(self, x: Value, rate: float) -> Value:
        return ops.apply_dropout(x, self._create_site_seed(), rate)

    def _create_site_seed(self) -> Value:
        self.site_count += 1
        return paddle.scale(self._seed, bias=self.site_count)  # It stays where the seed is.

    def _unpack_mask(self, site: DropoutSite, group_index: int) -> Value:
        """Return the fed bits as [bytes, 8] values, each 0 or 1 / (1 - rate)."""
        name = f"dropout_{site.number}_{group_index}"
        if name not in self.sites:
            self.sites[name] = site, group_index
            self._feeds[name] = paddle.static.data(name, [-1], "uint8")
        if site.rate not in self._mask_tables:
            table = paddle.assign((_BITS_BY_BYTE / (1 - site.rate)).astype(np.float32))
            table.stop_gradient = True
            self._mask_tables[site.rate] = table
        return take_rows(self._mask_tables[site.rate], self._feeds[name].cast("int64"))
