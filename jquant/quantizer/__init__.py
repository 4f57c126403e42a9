"""The one quantizer: it chooses scales, then codes, and packs them."""
