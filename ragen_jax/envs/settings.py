"""The settings of the games in JAX, and their limits. They can be checked without JAX."""

import dataclasses
import math
import unicodedata
from typing import ClassVar

import numpy as np

from ragen_jax.errors import InputError

MAX_SIDE = 32
FORMATS = ("grid", "coord", "grid_coord")
TRAINING_ARMS = (
    "Teacher/Trader, Librarian/Gambler, Accountant/Entrepreneur, Clerk/Speculator, "
    "Nurse/Prospector, Postman/Explorer, Pharmacist/Inventor, Cashier/Actor, Plumber/Pirate, "
    "Dentist/Musician, Baker/Racer, Phoenix/Dragon"
)
UNSEEN_ARMS = (
    "Engineer/Founder, Secretary/Adventurer, Bookkeeper/Investor, Janitor/Stuntman, "
    "Electrician/Novelist, Receptionist/Smuggler, Auditor/Boxer, Mechanic/Daredevil"
)
OPERATORS = "+-*/"
MOST_NUMBERS = 6
BLANK_SHARES = {"easy": 0.4, "medium": 0.5, "hard": 0.6}

_RAREST = 0.03  # share of Countdown's draws that fit; then 256 miss less than once in 2,000
_SETTING_TYPES = {bool: (bool,), int: (int,), float: (int, float), str: (str,)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Those of every environment in JAX."""

    max_actions: int = 10
    custom_instruction: str = ""  # is shown instead of `instruction`
    token_hint: int = 0  # the prompt asks for replies of at most this many tokens

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            kind = type(field.default)
            if kind in _SETTING_TYPES:
                fits = type(getattr(self, field.name)) in _SETTING_TYPES[kind]
                self.require(fits, field.name, f"of type {kind.__name__}, like {field.default!r}")
            if kind is int:
                self.require(abs(getattr(self, field.name)) < 2**31, field.name, "below 2^31")
            if kind is float:
                self.require(
                    not math.isnan(value := getattr(self, field.name)), field.name, "a number"
                )
                self.require(abs(value) < 1e30, field.name, "within float32's range")
        self.require(1 <= self.max_actions <= 10**6, "max_actions", "from 1 to 1,000,000")
        self.require(0 <= self.token_hint <= 10**6, "token_hint", "from 0, for none, to 1,000,000")

    def require(self, condition: bool, setting: str, expected: str) -> None:
        if not condition:
            raise InputError(
                f"{self.game_name()} setting {setting} is {getattr(self, setting)!r}, "
                f"but must be {expected}."
            )

    @classmethod
    def game_name(cls) -> str:
        return cls.__name__.removesuffix("Settings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridSettings(Settings):
    observation_format: str = "grid"
    symbols: str = ""
    meanings: tuple[str, ...] = ()  # what the prompt calls the symbols, if not as in `legend`

    # What each symbol stands for. The first two are terrain, which any number of cells may show.
    legend: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.observation_format in FORMATS, "observation_format", f"one of {', '.join(FORMATS)}"
        )
        self.require(
            len(self.symbols) == len(set(self.symbols)) == len(self.legend)
            and all(unicodedata.category(symbol)[0] in "LNPS" for symbol in self.symbols)
            and unicodedata.is_normalized("NFC", self.symbols),
            "symbols",
            f"{len(self.legend)} distinct visible characters, for: {', '.join(self.legend)}",
        )
        self.require(
            len(self.meanings) in (0, len(self.legend)),
            "meanings",
            f"empty, or a name for each of: {', '.join(self.legend)}",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SokobanSettings(GridSettings):
    symbols: str = "#_O√XPS"
    rows: int = 6
    columns: int = 6
    num_boxes: int = 1
    search_depth: int = 300

    legend: ClassVar[tuple[str, ...]] = (
        "wall",
        "floor",
        "target",
        "box on target",
        "box",
        "player",
        "player on target",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for side in ("rows", "columns"):
            self.require(5 <= getattr(self, side) <= MAX_SIDE, side, f"from 5 to {MAX_SIDE}")
        most = min((self.rows + self.columns) // 4, (self.rows - 2) * (self.columns - 2) // 8)
        self.require(
            1 <= self.num_boxes <= most,
            "num_boxes",
            f"from 1 to {most} on a {self.rows}x{self.columns} board",
        )
        # Every box after the first needs actions to walk to it.
        least = 2 if self.num_boxes == 1 else 5 * self.num_boxes
        self.require(self.search_depth >= least, "search_depth", f"at least {least}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrozenLakeSettings(GridSettings):
    symbols: str = "_OGPX√"
    size: int = 4
    ice_probability: float = 0.9
    success_rate: float = 0.8

    legend: ClassVar[tuple[str, ...]] = (
        "ice",
        "hole",
        "goal",
        "player",
        "player in hole",
        "player on goal",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(2 <= self.size <= MAX_SIDE, "size", f"from 2 to {MAX_SIDE}")
        self.require(0 < self.ice_probability <= 1, "ice_probability", "above 0 and at most 1")
        self.require(0 <= self.success_rate <= 1, "success_rate", "from 0 to 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BanditSettings(Settings):
    max_actions: int = 1
    arms: str = TRAINING_ARMS  # pairs of a name that sounds safe and one that sounds risky
    reverse_hint: bool = False
    safe_reward: float = 0.1
    risky_reward: float = 1.0
    risky_probability: float = 0.25

    action_capacity: ClassVar[int] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.max_actions == 1, "max_actions", "1, since one pull ends the episode")
        self.require(0 <= self.risky_probability <= 1, "risky_probability", "from 0 to 1")
        self.require(
            all(pair.count("/") == 1 for pair in self.arms.split(","))
            and len({name.lower() for name in self.names}) == len(self.names)
            and all(0 < len(name.encode()) < self.action_capacity for name in self.names)
            and unicodedata.is_normalized("NFC", self.arms),
            "arms",
            f"pairs of distinct names under {self.action_capacity} bytes, "
            "like 'Teacher/Trader, Phoenix/Dragon'",
        )

    @property
    def names(self) -> tuple[str, ...]:
        """Those that sound safe are at even indices, each followed by its partner."""
        return tuple(name.strip() for name in self.arms.replace("/", ",").split(","))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountdownSettings(Settings):
    max_actions: int = 1
    fewest_numbers: int = 3
    most_numbers: int = 4
    max_number: int = 99
    max_target: int = 100
    operators: str = "+-"  # that puzzles are made with; an answer may use all four

    def __post_init__(self) -> None:
        super().__post_init__()
        most = self.most_numbers
        self.require(self.max_actions == 1, "max_actions", "1, since one answer ends the episode")
        self.require(2 <= most <= MOST_NUMBERS, "most_numbers", f"from 2 to {MOST_NUMBERS}")
        self.require(2 <= self.fewest_numbers <= most, "fewest_numbers", f"from 2 to {most}")
        largest = math.ceil(2 ** (31 / most)) - 2
        exact = f"from 2 to {largest}, for exact arithmetic on {most} numbers"
        self.require(2 <= self.max_number <= largest, "max_number", exact)
        self.require(most <= self.max_target < 10**9, "max_target", f"from {most} to 10^9 - 1")
        known = self.operators and set(self.operators) <= set(OPERATORS)
        self.require(bool(known), "operators", f"some of {OPERATORS}")
        common = "such that targets are common: add + or -, lower max_number or raise max_target"
        self.require(self._share_of_targets() >= _RAREST, "operators", common)

    def _share_of_targets(self) -> float:
        """An estimate of how many draws of the most numbers give a whole target in range."""
        rng = np.random.default_rng(0)
        values, *others = rng.integers(1, self.max_number + 1, (self.most_numbers, 2000))
        for other in others:
            signs = rng.choice([OPERATORS.index(sign) for sign in self.operators], len(other))
            values = np.choose(
                signs, [values + other, values - other, values * other, values / other]
            )
        fits = (
            np.isclose(values, values.round(), 1e-12) & (values > 0.5) & (values <= self.max_target)
        )
        return float(fits.mean())


@dataclasses.dataclass(frozen=True, kw_only=True)
class SudokuSettings(Settings):
    max_actions: int = 64
    size: int = 9
    difficulty: str = "easy"
    blanks: int = 0  # instead of the difficulty's share

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.size in (4, 9), "size", "4 or 9")
        choices = f"one of {', '.join(BLANK_SHARES)}"
        self.require(self.difficulty in BLANK_SHARES, "difficulty", choices)
        fits = 0 <= self.blanks < self.size**2
        self.require(fits, "blanks", f"below {self.size**2}, or 0 to go by the difficulty")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Game2048Settings(Settings):
    max_actions: int = 700
    size: int = 4
    two_prob: float = 0.9  # the chance that a new tile is a 2, and not a 4
    use_log_reward: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(2 <= self.size <= 8, "size", "from 2 to 8")
        self.require(0 <= self.two_prob <= 1, "two_prob", "from 0 to 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RubiksCubeSettings(Settings):
    max_actions: int = 20
    scramble_depth: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.scramble_depth <= 1000, "scramble_depth", "from 1 to 1,000")
