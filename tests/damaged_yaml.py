"""A Hypothesis strategy: a good YAML file with a few slips in it."""

from hypothesis import strategies as st

_PIECES = [*"{}[]:,-&*!|>'\"#?%\n\t\\ \0", "", "\n  ", "extends: ", "\\U99999999", "null", "1e99"]
_PIECES += ["<<: ", "&a ", "*a", "2024-13-45", "0x_", "\xa0"]


@st.composite
def damaged(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        place, cut = draw(st.integers(0, len(text))), draw(st.integers(0, 9))
        text = text[:place] + draw(st.sampled_from(_PIECES)) + text[place + cut :]
    return text
