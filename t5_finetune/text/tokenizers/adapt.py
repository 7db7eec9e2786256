"""Fits a tokenizer to training data, so that the model can write its targets."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import regex

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers.base import Tokenizer, check_text
from t5_finetune.text.tokenizers.restore import UNKNOWN, learn_habits
from t5_finetune.text.tokenizers.tokenizer_json import clean_up

MAX_UNKNOWN = 0.15
_SAMPLE_PAIRS = 5000  # a sample has up to twice as many
_SAMPLE_CHARACTERS = 3_000_000
_PLACES_TRIED = 10
_NAMED = 12  # characters that a message lists
_BREAK = re.compile(r"[\n\r\t] {0,32}")  # with the indentation after it
_ACCENTED = regex.compile(r"\P{M}\p{M}+")
_LOOK_ALIKES = dict(zip("{}<>[]\\^`~|“”‘’«»—–", '()()()/*\'-/""\'\'""--', strict=True))


@dataclass
class _Survey:
    """Of all the targets, and an even sample of the pairs."""

    characters: Counter[str] = field(default_factory=Counter)
    breaks: Counter[str] = field(default_factory=Counter)
    specials: set[str] = field(default_factory=set)
    sample: list[tuple[str, str]] = field(default_factory=list)

    def text(self, side: int) -> str:
        """The sample's sources (0) or targets (1), joined."""
        return " ".join(_first_characters(pair[side] for pair in self.sample))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _survey(tokenizer: Tokenizer, pairs: Iterable[tuple[str, str]], new_tokens: Sequence[str] = ()) -> _Survey:
    """The characters within special tokens and `new_tokens` are not counted: they need no tokens of their own."""
    survey, stride = _Survey(), 1
    special, whole = _any_of(tokenizer.special_tokens()), _any_of([*tokenizer.special_tokens(), *new_tokens])
    targets: list[str] = []
    # Some files hold a letter and its accent apart. Most tokenizers join them, and then need the joined character.
    joins_accents = tokenizer.ids("e\u0301") == tokenizer.ids("\u00e9")

    def count() -> None:
        text = "\0".join(targets)
        check_text(text)
        if joins_accents and not unicodedata.is_normalized("NFC", text):
            text = _ACCENTED.sub(lambda found: unicodedata.normalize("NFC", found[0]), text)
        survey.specials.update(special.findall(text))
        survey.breaks.update(_BREAK.findall(text))
        survey.characters.update(whole.sub("", text))
        targets.clear()

    for number, (source, target) in enumerate(pairs):
        targets.append(target.strip())
        if len(targets) == 1000:
            count()
        if number % stride == 0:
            survey.sample.append((source, target))
            if len(survey.sample) == 2 * _SAMPLE_PAIRS:
                survey.sample, stride = survey.sample[::2], 2 * stride
    count()
    del survey.characters["\0"]
    return survey


def _first_characters(texts: Iterable[str]) -> Iterator[str]:
    size = 0
    for text in texts:
        yield text
        if (size := size + len(text)) > _SAMPLE_CHARACTERS:
            return


def _is_lost(tokenizer: Tokenizer, character: str, text: str) -> bool:
    """Whether it mostly becomes an unknown token where it stands in `text`: a vocabulary may have it only in words."""
    verdicts = []
    for match in islice(re.finditer(re.escape(character), text), _PLACES_TRIED):
        before, after = text[max(0, match.start() - 30) : match.end()], text[match.start() : match.end() + 30]
        word = before.split()[-1] + after.split()[0][1:]
        ids, plain = tokenizer.ids(word), character.lower()
        kept = tokenizer.text(ids).lower().count(plain)
        verdicts.append(tokenizer.unknown_id in ids and kept < word.lower().count(plain))
    return 2 * sum(verdicts) >= len(verdicts)


def _missing(tokenizer: Tokenizer, counts: Counter[str], text: str) -> list[str]:
    """Those of the counted characters that the vocabulary lacks, the commonest first. `text` shows them in use."""

    def is_missing(character: str) -> bool:
        if character.isspace() or character == UNKNOWN:
            return False
        # WordPiece may know a character at the start of a word, and not within one.
        alone = character if tokenizer.keeps_spacing else 2 * character
        return tokenizer.unknown_id in tokenizer.ids(alone) and _is_lost(tokenizer, character, text)

    return [character for character, _ in counts.most_common() if is_missing(character)]


def _lost_breaks(tokenizer: Tokenizer, counts: Counter[str]) -> list[str]:
    found = dict.fromkeys(form for space, _ in counts.most_common() for form in (space[0], space))
    return [space for space in found if space not in tokenizer.text(tokenizer.ids(f"1{space}1"))]


def _listed(tokens: Sequence[str]) -> str:
    names = {"\n": "line breaks", "\r": "carriage returns", "\t": "tabs"}
    visible = [token if token.isprintable() else ascii(token) for token in tokens if not token.isspace()]
    parts = [" ".join(visible[:_NAMED])] if visible else []
    if len(visible) > _NAMED:
        parts.append(f"{len(visible) - _NAMED:,} more")
    parts += dict.fromkeys(names[token[0]] for token in tokens if token.isspace() and token[0] in names)
    return " and ".join(parts)


def commonest_missing(tokenizer: Tokenizer, texts: Iterable[str]) -> str:
    """A sentence for a message, from the first of the texts. It is empty if the vocabulary lacks nothing."""
    text = " ".join(_first_characters(texts))
    missing = _missing(tokenizer, Counter(text), text)
    return f"The commonest characters that it lacks are {_listed(missing)}." if missing else ""


def _check_language(tokenizer: Tokenizer, counts: Counter[str], text: str, limit: float, what: str) -> None:
    """Goes by letters: a few missing symbols can be added, and a missing alphabet means another model."""
    letters = Counter({character: count for character, count in counts.items() if character.isalpha()})
    missing = _missing(tokenizer, letters, text)
    share = sum(letters[character] for character in missing) / max(1, letters.total())
    if share > limit:
        raise UserError(
            f"The tokenizer turns {share:.0%} of the letters of {what} into unknown tokens, so the model does not "
            f"know their language. The commonest characters that it lacks are {_listed(missing)}. Use a model for "
            "this language, such as google/mt5-small, or raise --max-unknown."
        )


def _check_pairs(tokenizer: Tokenizer, survey: _Survey, limit: float) -> None:
    sources = survey.text(0)
    _check_language(tokenizer, Counter(sources), sources, limit, "the training sources")
    _check_language(tokenizer, survey.characters, survey.text(1), limit, "the training targets")


def _unwritable(tokenizer: Tokenizer, survey: _Survey) -> list[str]:
    return _missing(tokenizer, survey.characters, survey.text(1)) + _lost_breaks(tokenizer, survey.breaks)


def unwritable_note(tokenizer: Tokenizer, targets: Iterable[str]) -> str | None:
    lost = _unwritable(tokenizer, _survey(tokenizer, (("", target) for target in targets)))
    if not lost:
        return None
    return f"The targets need {_listed(lost)}, which the vocabulary lacks. A run adds them, unless --no-add-characters."


def _starting_ids(tokenizer: Tokenizer, token: str) -> list[int]:
    """The old tokens whose mean a new token starts from.

    A word starts from its parts. A character starts half from one that looks like it (n for ñ), or else from the
    unknown token, which stood for it until now; and half from its Unicode name, so that no two start alike. A mean
    of rows never has the highest logit, so the model's greedy outputs stay as they were until it is trained.
    """

    def known_ids(text: str) -> list[int]:
        ids = [number for number in tokenizer.ids(text) if number != tokenizer.unknown_id]
        return [number for number in ids if tokenizer.text([number]).strip()]

    unknown = [max(tokenizer.unknown_id, 0)]
    if len(token) > 1 and not token.isspace():
        return known_ids(token) or unknown
    alike = known_ids(_LOOK_ALIKES.get(token) or unicodedata.normalize("NFKD", token)[0])[-1:] or unknown
    spaces = {"\n": "line", "\r": "return", "\t": "tab"}
    name = f"{spaces.get(token[0], '')} {len(token)}" if token.isspace() else unicodedata.name(token, str(ord(token)))
    described = known_ids(name.lower())
    return alike * max(1, len(described)) + described


def _extended(tokenizer: Tokenizer, characters: list[str], tokens: Sequence[str], sentinels: bool) -> Tokenizer:
    if any(not token.strip() for token in tokens):
        raise UserError("--add-token needs a text that is not blank.")
    sentinels = sentinels and not tokenizer.reads_sentinels
    if not (characters or tokens or sentinels):
        return tokenizer
    new = tokenizer.extended(characters, tokens, sentinels)
    rows = dict(tokenizer.options.starting_rows)
    for token in (*characters, *tokens):
        for number in new.ids(token):
            if number >= tokenizer.vocab_size and number not in new.sentinel_ids:
                rows.setdefault(number, _starting_ids(tokenizer, token))
    # Sentinels that follow a SentencePiece model keep the rows that the model has for them.
    rows |= {number: [] for number in range(tokenizer.vocab_size, new.vocab_size) if number not in rows}
    if characters:
        say(f"New tokens, which the targets need and the vocabulary lacked: {_listed(characters)}.")
    if tokens:
        say(f"New tokens from --add-token: {_listed(tokens)}.")
    return new.with_options(starting_rows=rows)


def _characters_to_add(tokenizer: Tokenizer, survey: _Survey, add_characters: bool) -> list[str]:
    lost = _unwritable(tokenizer, survey)
    if lost and not add_characters:
        say(f"The targets need {_listed(lost)}, which the vocabulary lacks, so the model cannot learn to write them.")
    return lost if add_characters else []


def _with_habits(tokenizer: Tokenizer, survey: _Survey) -> Tokenizer:
    keeps_clean_up = tokenizer.options.clean_up and all(clean_up(target) == target for _, target in survey.sample)
    tokenizer = tokenizer.with_options(clean_up=keeps_clean_up, target_specials=sorted(survey.specials))
    return tokenizer.with_options(habits=learn_habits(survey.sample, tokenizer.round_trip))


def adapt_tokenizer(
    tokenizer: Tokenizer,
    pairs: Iterable[tuple[str, str]],
    *,
    add_token: Sequence[str] = (),
    add_characters: bool = True,
    max_unknown: float = MAX_UNKNOWN,
) -> Tokenizer:
    """A tokenizer that can write the pairs' targets and knows how they are spelled, as a run makes it.

    A model that is loaded with it gets rows for the new tokens. Data in the wrong language is refused.
    """
    tokens = [add_token] if isinstance(add_token, str) else list(dict.fromkeys(add_token))
    survey = _survey(tokenizer, pairs, tokens)
    _check_pairs(tokenizer, survey, max_unknown)
    sentinel = _any_of(tokenizer.sentinels)
    sentinels = any(map(sentinel.search, [*survey.specials, *(source for source, _ in survey.sample)]))
    characters = _characters_to_add(tokenizer, survey, add_characters)
    return _with_habits(_extended(tokenizer, characters, tokens, sentinels), survey)


def adapt_to_corpus(
    tokenizer: Tokenizer,
    documents: Iterable[str],
    *,
    sentinels: bool,
    add_token: Sequence[str] = (),
    add_characters: bool = True,
    max_unknown: float = MAX_UNKNOWN,
) -> Tokenizer:
    """`adapt_tokenizer` for pretraining, from the corpus's first documents. `sentinels` is for span corruption."""
    survey = _survey(tokenizer, (("", document) for document in _first_characters(documents)), add_token)
    _check_language(tokenizer, survey.characters, survey.text(1), max_unknown, "the corpus")
    characters = _characters_to_add(tokenizer, survey, add_characters)
    new = _extended(tokenizer, characters, list(dict.fromkeys(add_token)), sentinels)
    return new.with_options(target_specials=list(new.sentinels) if sentinels else sorted(survey.specials))


def checked_for_fit(
    tokenizer: Tokenizer, pairs: Iterable[tuple[str, str]], max_unknown: float = MAX_UNKNOWN
) -> Tokenizer:
    """What can be done for a model that is already built, and so can take no new tokens. The ids stay as they are."""
    survey = _survey(tokenizer, pairs)
    _check_pairs(tokenizer, survey, max_unknown)
    if lost := _unwritable(tokenizer, survey):
        say(
            f"The targets need {_listed(lost)}, which the vocabulary lacks, so the model cannot learn to write them. "
            "To add them, give adapt_tokenizer(tokenizer, pairs) to build_model and to the DataGenerator."
        )
    return _with_habits(tokenizer, survey)
