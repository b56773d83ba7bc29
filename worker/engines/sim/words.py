"""The tokens that `sim` draws from, chosen so that its replies can be read and searched."""

from pathlib import Path

from protocol.errors import SetupError
from protocol.model import load_tokenizer

WORDS = """
    about after again air all also and animal answer any around ask back because before begin
    between big book both boy build call came can change city close come could country cover day
    does down draw each earth end even every eye face family far father few find first follow food
    form found four from give good great group grow hand hard have head help here high home house
    idea just keep kind know land large last late learn leave left letter life light line little
    live long look made make many mean might more most mother move much must name near need never
    new next night now number often old only open other over own page paper part people picture
    place plant play point read real right river run same say school sea second see seem set should
    show side small some sound start state still stop story study such sun take tell than that the
    then there thing think three through time together tree try turn under until use very walk want
    watch water way well went were what when where while white with word work world write year young
""".split()  # noqa: SIM905 (a list would take a line a word)


def word_tokens(folder: Path) -> list[int]:
    """Those of the words above that are one token, the space before them included."""
    tokenizer = load_tokenizer(folder)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    # After another word, because tokenisers differ in what they do at the start of a text.
    lead = len(encode("a"))
    encodings = (encode(f"a {word}")[lead:] for word in WORDS)
    tokens = sorted({encoding[0] for encoding in encodings if len(encoding) == 1})
    if len(tokens) < 2:
        raise SetupError("the sim engine needs a tokeniser with English words among its tokens")
    return tokens
