"""An edit with its words, as a finding carries it."""

from samedevice.findings.records import Help
from samedevice.fixes.edits import Edits

Offers = tuple[Help, ...]


def offer(text: str, edits: Edits, *, unsafe: bool = False, is_a_guess: bool = False) -> Offers:
    """Nothing if there are no edits, so that offers can simply be added up."""
    return (Help(text, edits, unsafe, is_a_guess),) if edits else ()
