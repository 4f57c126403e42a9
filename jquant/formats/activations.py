"""What happens to a layer's inputs before its product, and to keys and values in a cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jquant.utils import limits, values
from jquant.utils.errors import check_choice, naming

# The largest code of each format.
TOPS = {"int8": 127.0, "fp8": 448.0}
# Smaller peaks are raised to this, so that zeros round to zeros.
LEAST_PEAK = 1e-30
ALPHA = 0.5  # SmoothQuant's, for a rule that says only `"smooth": true`.
DYNAMIC = ("token", "tensor")
OBSERVERS = ("abs_max", "avg", "abs_max_channel_wise")
NO_CACHE = "The config's KV cache has no effect here: the model has none that jquant knows."
_ROUNDINGS = ("ties-to-even", "ties-away")
_OF_ROUNDING = ("scale", "group", "rounding", "threshold", "full_range")


@dataclasses.dataclass(frozen=True)
class Activations:
    """The steps that inputs go through, in this order: shift, smooth, Hadamard, rounding.

    Attributes:
        format: What they are rounded to: `"int8"`, `"fp8"` (e4m3), or None to stay float.
        scale: Where the peak that meets the largest code comes from: each `"token"`, the whole
            `"tensor"` of one call, or one of `OBSERVERS`, whose peaks are stored.
        group: If not zero, a token has a peak for each run of so many features.
        rounding: `"ties-to-even"` or `"ties-away"`.
        threshold: If not zero, a feature that passes it in any row stays float, as in LLM.int8.
        full_range: Whether int8 goes down to -128, with the peak at 127.5.
        hadamard: The side of the blocks that are rotated, or zero.
        shift: Whether each feature is centred.
        smooth: SmoothQuant's alpha, or zero.
        only_after_norms: Whether shift and smooth pass over a layer that no norm feeds.
    """

    format: str | None = None
    scale: str = "token"
    group: int = 0
    rounding: str = "ties-to-even"
    threshold: float = 0.0
    full_range: bool = False
    hadamard: int = 0
    shift: bool = False
    smooth: float = 0.0
    only_after_norms: bool = False

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice("format of activations", self.format, TOPS)
        check_choice("scale", self.scale, (*DYNAMIC, *OBSERVERS))
        check_choice("rounding of activations", self.rounding, _ROUNDINGS)
        _check_numbers(self)
        _check_combination(self)

    def __str__(self) -> str:
        words = ["shifted"] * self.shift + ["smoothed"] * bool(self.smooth)
        words += [f"rotated in blocks of {self.hadamard}"] * bool(self.hadamard)
        unit = f"group of {self.group}" if self.group else self.scale
        if self.format:
            words.append(f"{self.format} {f'by {unit}' if self.is_static else f'per {unit}'}")
        words += [f"outliers over {self.threshold:g} in float"] * bool(self.threshold)
        return ", ".join(words + ["ties away"] * (self.rounding == "ties-away"))

    @property
    def is_static(self) -> bool:
        return self.scale in OBSERVERS

    @property
    def needs_data(self) -> bool:
        return self.is_static or self.shift or bool(self.smooth)

    @property
    def top(self) -> float:
        """Where the peak lies, among the codes."""
        return TOPS[str(self.format)] + self.full_range / 2

    @property
    def has_integer_product(self) -> bool:
        """Whether a row is int8 codes of one step, which can then wait until after the sum."""
        varies = self.group or self.threshold or self.scale == "abs_max_channel_wise"
        return self.format == "int8" and not varies

    def check_without_data(self) -> None:
        if self.needs_data:
            raise uncalibrated(f"Activations ({self})")

    def for_packed(self, present: "Activations | None", has_parts: bool) -> "Activations | None":
        """What the spec of a weight that is packed already becomes, when a rule asks for this.

        It may have this inputs part, or it may take on a dynamic rounding, which moves no code.
        """
        if present == self.stored() and (present or has_parts or self.only_after_norms):
            return present
        if present or has_parts or self.hadamard:
            raise ValueError(
                f"it is packed already, and not for the activations asked for ({self}). Start "
                "from the float weight."
            )
        self.check_without_data()
        return self.stored()

    def stored(self) -> "Activations | None":
        """What a packed weight's spec keeps. Its own arrays tell of shift and smooth."""
        kept = dataclasses.replace(self, shift=False, smooth=0.0, only_after_norms=False)
        return kept if kept.format or kept.hadamard else None

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != DEFAULTS[name]}


DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Activations)}


@dataclasses.dataclass(frozen=True)
class CacheRounding:
    """How keys and values are stored in 8 bits.

    Attributes:
        how: Its scale is `"token"`, a peak for each token and head, or `"abs_max"`.
        peaks: For `"abs_max"`, once calibrated: [layers][keys, values][kv heads].
    """

    how: Activations
    peaks: tuple[tuple[tuple[float, ...], ...], ...] | None = None

    def __str__(self) -> str:
        return str(self.how)

    @property
    def needs_data(self) -> bool:
        return self.how.is_static and self.peaks is None

    def with_peaks(self, peaks: Any) -> "CacheRounding":
        try:
            array = np.array(peaks, np.float32)
        except (TypeError, ValueError, OverflowError):
            array = np.zeros(0, np.float32)
        if array.ndim != 3 or array.shape[1] != 2 or not (np.isfinite(array) & (array >= 0)).all():
            raise ValueError(
                f"'peaks' is {peaks!r:.80}, but must give each layer two lists, for its keys and "
                "its values, with a finite magnitude for each head."
            )
        return CacheRounding(self.how, tuple(tuple(map(tuple, pair)) for pair in array.tolist()))

    def check_fit(self, layers: int, kv_heads: int) -> None:
        """Raises unless a model of this size can use it as it is."""
        if self.needs_data:
            raise uncalibrated(f"The KV cache in {self}")
        if self.peaks and np.shape(self.peaks)[::2] not in [(layers, kv_heads), (layers, 1)]:
            raise ValueError(
                f"The KV cache has peaks of shape {np.shape(self.peaks)}, but the model has "
                f"{layers} layers of {kv_heads} heads. Calibrate it for this model."
            )

    def to_dict(self) -> dict[str, Any]:
        peaks = {} if self.peaks is None else {"peaks": np.array(self.peaks).tolist()}
        return self.how.to_dict() | peaks


def in_words(how: Activations | None, parts: Collection[str]) -> str:
    """A packed weight's inputs part, from its spec and the names of its arrays; or ""."""
    shown = dict(shift="input_shift" in parts, smooth=float("input_scale" in parts))
    return str(dataclasses.replace(how or Activations(), **shown))  # type: ignore[arg-type]


def uncalibrated(subject: str) -> ValueError:
    return ValueError(
        f"{subject} must be measured on sample inputs. Pass calibrate= to load_model or "
        "quantize_model, or --calibrate on the command line; or learn it with jquant.training. "
        "Scales per token, with no shift or smooth, need no data."
    )


def unobserved(cause: str) -> ValueError:
    return ValueError(
        f"its inputs cannot be measured, as {cause}. Give this layer a rule with scales per token, "
        "and no shift or smooth."
    )


def check_blocks(hadamard: int, inputs: int) -> None:
    if hadamard and inputs % hadamard:
        raise ValueError(
            f"Hadamard blocks of {hadamard} do not divide the layer's {inputs} inputs. The largest "
            f"that do are of {inputs & -inputs}."
        )


@functools.cache
def hadamard_matrix(side: int) -> np.ndarray:
    """Sylvester's, of ones and minus ones. Its square is `side` times the identity."""
    if side == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(np.array([[1, 1], [1, -1]], np.float32), hadamard_matrix(side // 2))


def _check_numbers(how: Activations) -> None:
    for name, default in DEFAULTS.items():
        value, kind = getattr(how, name), type(default)
        kinds = (int, float) if kind is float else (kind,)
        if kind in (bool, int, float) and not (type(value) in kinds and 0 <= value < math.inf):
            wanted = "true or false" if kind is bool else f"a {kind.__name__} from 0 up"
            raise ValueError(f"{name!r} is {value!r:.80}, but must be {wanted}.")
    if how.hadamard & how.hadamard - 1:
        raise ValueError(f"A Hadamard block is a power of two, such as 32, not {how.hadamard}.")
    limits.check(how.hadamard, limits.HADAMARD, "features in a Hadamard block")
    if how.smooth > 1:
        raise ValueError(f"'smooth' is {how.smooth}, but must be true, or an alpha up to 1.")


def _check_combination(how: Activations) -> None:
    needs = dict.fromkeys(_OF_ROUNDING, (how.format is not None, "a 'format'"))
    if how.format is not None:
        per_token = how.scale == "token"
        needs["group"] = per_token, "the scale 'token'"
        needs["threshold"] = per_token and not how.hadamard, "the scale 'token', and no 'hadamard'"
        needs["full_range"] = how.format == "int8", "the format 'int8'"
    needs["only_after_norms"] = how.shift or bool(how.smooth), "'shift' or 'smooth'"
    for name, value in how.to_dict().items():
        if name in needs and not needs[name][0]:
            raise ValueError(f"{name}={value!r} needs {needs[name][1]}.")


def read_activations(value: object) -> Activations:
    with naming("activations"):
        how = _read(_fields(value, list(DEFAULTS)))
        if how == Activations():
            raise ValueError(f"{value!r:.80} does nothing. Give a 'format', or remove it.")
    return how


def read_cache(value: object) -> CacheRounding | None:
    if value is None:
        return None
    with naming("kv_cache"):
        fields = _fields(value, ["format", "scale", "rounding", "peaks"])
        peaks, how = fields.pop("peaks", None), _read(fields)
        if how.format is None:
            raise ValueError("the key 'format' is missing.")
        check_choice("scale", how.scale, ("token", "abs_max"))
        if peaks is not None and not how.is_static:
            raise ValueError("'peaks' needs the scale 'abs_max'.")
        return CacheRounding(how) if peaks is None else CacheRounding(how).with_peaks(peaks)


def _fields(value: object, keys: Sequence[str]) -> dict[str, Any]:
    """A lone word is a format."""
    return values.fields_of(value if isinstance(value, Mapping) else {"format": value}, (), keys)


def _read(fields: Mapping[str, Any]) -> Activations:
    given = {name: value for name, value in fields.items() if value is not None}
    return Activations(**{name: _reader(name)(name, value) for name, value in given.items()})


def _reader(name: str) -> Callable[[str, Any], Any]:
    readers: dict[type, Any] = {bool: values.boolean, int: values.integer, float: values.number}
    if name == "smooth":
        return _alpha
    return readers.get(type(DEFAULTS[name]), lambda _, value: values.word(value))


def _alpha(name: str, value: object) -> float:
    try:
        return values.number(name, value)
    except ValueError:
        return ALPHA * values.boolean(name, value)
