"""The pictures of a comparison."""

from exptrain.sweep.pictures.curves import draw_curves
from exptrain.sweep.pictures.heat_map import draw_heat_map
from exptrain.sweep.pictures.keys import draw_keys

PICTURES = {"comparison.png": draw_curves, "comparison_keys.png": draw_keys, "comparison_heat_map.png": draw_heat_map}
"""Each makes a figure of some `Results`, or None if it does not apply."""
