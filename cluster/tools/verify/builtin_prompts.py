"""The default prompts: several kinds of text, from one word to many KV blocks."""

from cluster.tools.verify.prompt import Prompt

_COMPLETIONS = {
    "one word": "Although",
    "story": (
        "The ferry had stopped running at dusk, so the surveyor carried her instruments back up "
        "the hill and knocked at the only house that showed a light. The man who opened the door"
    ),
    "science": (
        "A lake freezes from the top down because water is densest a few degrees above its "
        "freezing point. As the surface cools in autumn, the colder water sinks and warmer water "
        "rises to replace it, until the whole lake is at about four degrees Celsius. After that,"
    ),
    "news": (
        "The town council voted on Tuesday to close the old bridge to lorries, after engineers "
        "found cracks in two of its five arches. Repairs are expected to take"
    ),
    "contract": (
        "7.2 Either party may end this agreement by giving thirty days' written notice. Fees that "
        "were due before the notice remain payable, and equipment that was lent must be returned "
        "in working order.\n7.3"
    ),
    "recipe": "Lentil soup, for four\n\nIngredients:\n- 250 g red lentils\n- 1 onion, chopped\n-",
    "python": (
        "def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:\n"
        '    """Join the intervals that overlap, and return them in order."""\n'
        "    merged = []\n"
        "    for start, end in sorted(intervals):\n"
    ),
    "sql": (
        "-- The ten customers who spent most last year, with their number of orders\n"
        "SELECT c.name, COUNT(*) AS orders,"
    ),
    "json": '{"station": "north pier", "readings": [{"hour": 0, "tide_m": 1.42}, {"hour": 1,',
    "numbers": "Squares: 1, 4, 9, 16, 25, 36, 49, 64, 81, 100, 121,",
    "french": "Quand le marché ferme, les pêcheurs rangent leurs filets et se retrouvent au",
    "german": "Wer im Winter über den Pass fahren möchte, sollte früh aufbrechen, denn",
    "chinese": "春天到了以后河边的柳树开始发芽。孩子们放学后喜欢",
    "symbols": "Packing list 🎒: tent ⛺, map 🗺, water ≥ 2 L, budget ≈ €40,",
}
_QUESTIONS = {
    "explain": "Why does bread go stale faster in a refrigerator than on the counter?",
    "arithmetic": (
        "A tank holds 240 litres. One pipe fills it at 12 litres a minute while another drains "
        "4 litres a minute. How long does it take to fill from empty? Work step by step."
    ),
    "code": "Write a C function that reverses a singly linked list in place.",
    "poem": "Write a short poem about a lighthouse in fog.",
    "translate": "Translate into Spanish: The library opens at nine, but the archive is closed.",
    "edit": (
        "Correct the spelling and repeat the text: The comittee will recieve the reports on "
        "Wendesday, and each seperate department is expected to send its figures beforhand."
    ),
}
_CONVERSATION = [
    ("user", "My tomato plants have yellow leaves near the bottom."),
    ("assistant", "That is often too much water or too little nitrogen. How often do you water?"),
    ("user", "Every morning, and they are in small pots. What should I change first?"),
]
_GOODS = ("rope", "salt", "timber", "copper wire", "barley", "lamp oil", "canvas")
_PLACES = ("north shed", "cellar", "upper loft", "quay", "east yard")
_FATES = ("arrived wet", "was counted twice", "is paid for", "awaits a buyer")
_LEDGER_ROWS = 48


def builtin_prompts() -> list[Prompt]:
    ledger = _ledger()
    completions = {"ledger": f"{ledger}\nLot"} | _COMPLETIONS
    questions = _QUESTIONS | {"recall": f"{ledger}\n\nWhat is in lot 103, and where is it kept?"}
    return [
        *(_completion(name, text) for name, text in completions.items()),
        *(_chat(name, [("user", text)]) for name, text in questions.items()),
        _chat("conversation", _CONVERSATION),
        # Last, so that it finds the first prompt's blocks cached.
        _completion("ledger summary", f"{ledger}\n\nIn short, the warehouse"),
    ]


def _completion(name: str, text: str) -> Prompt:
    return Prompt(f"built-in {name}", text, may_be_cut=True)


def _chat(name: str, turns: list[tuple[str, str]]) -> Prompt:
    return Prompt(
        f"built-in {name}",
        "".join(f"{role}: {content}\n" for role, content in turns) + "assistant:",
        [{"role": role, "content": content} for role, content in turns],
        may_be_cut=True,
    )


def _ledger() -> str:
    return "\n".join(
        f"Lot {100 + row}: {row * 37 % 89 + 2} crates of {_GOODS[row % len(_GOODS)]}, kept in the "
        f"{_PLACES[row % len(_PLACES)]}. It {_FATES[row % len(_FATES)]}."
        for row in range(_LEDGER_ROWS)
    )
