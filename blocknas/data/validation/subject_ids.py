"""Resolving subject ids. One person under two ids would be on both sides of a split, which no audit can detect."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from blocknas.data.import_log import ImportLog
from blocknas.data.labels import normalize_text
from blocknas.data.options import ImportOptions
from blocknas.data.source import get_natural_sort_key
from blocknas.errors import BlocknasError, format_list

# Unlike \b, these treat digits and underscores as word boundaries.
_WORD_START = r"(?<![^\W\d_])"
_WORD_END = r"(?![^\W\d_])"
_SUBJECT_ID = r"(?:subject|subj|sub|participant|patient|person|proband|volunteer|user|pat|pp|vp|id|s|p)[-_ ]?\d+"
SUBJECT_ID_PATTERN = re.compile(rf"{_WORD_START}{_SUBJECT_ID}", re.IGNORECASE)
_VISIT = r"(?:session|sess|ses|visit|day|night|week|month|run|trial|block|take|wave|timepoint)[-_ ]?(?:\d+|[a-d])"
_DATE = r"(?<!\d)(?:(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-_.][0-3]\d[-_.](?:19|20)\d\d)(?:[T_ -][\d.:-]{4,})?"
_PHASE = r"pre|post|before|after|baseline|follow[-_ ]?up|retest|morning|evening|train(?:ing)?|test(?:ing)?|val|copy"
# An abbreviated session matches only after a digit: S001R02 is a run of S001, but R02 may be a subject.
_ABBREVIATED_SESSION = r"(?<=\d)[-_ .]*(?:recording|rec|part|rep|[dvtrs])[-_]?\d+"
_SESSION_PATTERN = re.compile(
    rf"[-_ .]*(?:{_WORD_START}(?:{_VISIT}|{_PHASE}|ses-[^\W_]+){_WORD_END}|{_DATE}(?!\d)|\(\d+\))"
    rf"|{_ABBREVIATED_SESSION}{_WORD_END}",
    re.IGNORECASE,
)
_STUDY_GROUP_PATTERN = re.compile(
    r"controls?|ctrl|patients?|healthy|cases?|hc|pd|ad|mci|male|female|m|f|young|old|(group|site)\w*", re.IGNORECASE
)
CONDITION_PATTERN = re.compile(
    r"rest(ing)?|relax(ed)?|stress(ed)?|task|(no[-_ ]?)?pain|walk(ing)?|run(ning)?|sit(ting)?|stand(ing)?|sleep|awake"
    r"|left|right|controls?|patients?|healthy|(ab)?normal|(class|label|condition|group|gesture|activity)[-_ ]?\w{1,2}",
    re.IGNORECASE,
)
# Splits at separators, before letters that end a name after a digit, and before digits that end it after a word.
_TOKEN_BOUNDARY_PATTERN = re.compile(r"[-_ .]+|(?<=\d)(?=[^\W\d_]+$)|(?<=[^\W\d_]{3})(?=\d+$)")


def strip_session(name: str) -> str:
    """Remove session markers: `s1_day2` becomes `s1`, and `day2` becomes an empty string."""
    subject_match = SUBJECT_ID_PATTERN.search(name)

    def get_replacement(session_match: re.Match[str]) -> str:
        if subject_match is None:
            return ""
        overlaps_subject = session_match.start() < subject_match.end() and subject_match.start() < session_match.end()
        return session_match[0] if overlaps_subject else ""

    return _SESSION_PATTERN.sub(get_replacement, name).strip("-_ .")


def normalize_id(name: str) -> str:
    """Return a comparison key that is equal for S01, s1, S_01, sub-01 and 1, and for José Luis and joseluis."""
    name = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", normalize_text(name)))
    if len(name) == 1 or re.fullmatch(r"-\d+", name):
        return name.casefold()
    tokens = []
    for token in re.findall(r"\d+|[^\W\d_]+|[^\w\s.-]", name.casefold()):
        if token.isdecimal():
            token = token.lstrip("0") or "0"
        tokens.append(token)
    key = re.sub(r"^(subject|subj|sub|s) (?=\d)|^sub ", "", " ".join(tokens))
    # Separators between words are ignored. Those between numbers are not, since 1_2 is not 12.
    return re.sub(r"(?<=[^\W\d_]) (?=[^\W\d_])", "", key)


def _find_visit_stems(names: Iterable[str]) -> dict[str, str]:
    """Map names such as `anna_1`, `anna_2` and `ben_1` to their stems, if the numbers look like visits.

    Visits give many stems with few numbers each. Sites or study groups give few stems with many numbers each.
    """
    stems = {}
    for name in names:
        match = re.fullmatch(r"([^\W\d_]{3,})[-_ .]?\d", name)
        if match and not _STUDY_GROUP_PATTERN.fullmatch(match[1]):
            stems[name] = match[1]
    name_counts = Counter(stem.casefold() for stem in stems.values())
    if len(name_counts) < max([2, *name_counts.values()]):
        return {}
    return stems


def _extract_base_id(name: str) -> str:
    """Remove the session and any suffix after the id: `s1_day2` and `s1_a` become `s1`, and `07b` becomes `07`."""
    base_id = strip_session(name) or name
    match = SUBJECT_ID_PATTERN.match(base_id) or re.match(r"\d+(?=[-_ ]?[a-z]$|[-_.]\d$)", base_id, re.IGNORECASE)
    return match[0] if match else base_id


def _find_similar_ids(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the groups of two or more `names` that may be one person, keyed by the id that a merge gives them."""
    names = list(dict.fromkeys(names))
    visit_stems = _find_visit_stems(names)
    base_ids = {name: _extract_base_id(visit_stems.get(name, name)) for name in names}
    groups = defaultdict(list)
    for name in names:
        groups[normalize_id(base_ids[name])].append(name)
    return {base_ids[group[0]]: group for group in groups.values() if len(group) > 1}


def _find_equivalent_ids(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the groups of two or more `names` that are equal as table cells, such as `2` and `2.0`, by that value.

    A name without an equivalent is not normalized, because the splits and a store's checksums depend on the ids.
    """
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[normalize_text(name)].append(name)
    return {text: group for text, group in groups.items() if len(group) > 1}


def _merge_ids(id_by_name: dict[str, str], groups: dict[str, list[str]], import_log: ImportLog) -> dict[str, str]:
    """Replace each subject id that is in one of `groups` with that group's key."""
    replacements = {}
    for merged_id, group in groups.items():
        import_log.add_message(f"Subject {merged_id} is {format_list(map(repr, group))}.")
        replacements.update(dict.fromkeys(group, merged_id))
    return {name: replacements.get(subject_id, subject_id) for name, subject_id in id_by_name.items()}


def resolve_subject_ids(
    names: Iterable[str], options: ImportOptions, import_log: ImportLog, source_name: object
) -> dict[str, str]:
    """Map each of `names` to its subject id. Raises if names may be one person, unless --ids or --same decides."""
    id_by_name = {name: options.same.get(name, name) for name in sorted(set(names), key=get_natural_sort_key)}
    unknown_names = [name for name in options.same if name not in id_by_name]
    if unknown_names:
        raise BlocknasError(
            f"--same: there is no subject {format_list(unknown_names)}, only {format_list(id_by_name, 20)}."
        )
    id_by_name = _merge_ids(id_by_name, _find_equivalent_ids(id_by_name.values()), import_log)
    if options.ids == "exact" or options.model_input:
        return id_by_name
    similar_ids = _find_similar_ids(id_by_name.values())
    if similar_ids and options.ids != "merge":
        first_group, *other_groups = similar_ids.values()
        message = (
            f"{source_name}: the subjects {format_list(map(repr, first_group))} look like one person, who would be in "
            "both the training and the test data. Run `blocknas import` with --ids merge to merge such ids, or with "
            '--ids exact if they are different people. In Python, pass ids="merge" or ids="exact" (to an estimator, '
            "in `settings`)."
        )
        if other_groups:
            message += f" The option also applies to {format_list(other_groups, 4)}."
        raise BlocknasError(message)
    return _merge_ids(id_by_name, similar_ids, import_log)


def _is_group_and_number(tokens: list[str]) -> bool:
    """Whether the tokens are those of a name such as `control_1`."""
    return len(tokens) == 2 and bool(_STUDY_GROUP_PATTERN.fullmatch(tokens[0])) and tokens[1].isdecimal()


def find_ambiguous_ids(names: Sequence[str]) -> list[str]:
    """Return the first group of file or directory `names` that may be one subject, such as `anna_1` and `anna_2`."""
    token_lists = [_TOKEN_BOUNDARY_PATTERN.split(name.casefold()) for name in names]
    if all(map(_is_group_and_number, token_lists)):
        return []

    names_by_subject = defaultdict(list)
    for name in names:
        match = SUBJECT_ID_PATTERN.search(name)
        if match:
            names_by_subject[normalize_id(match[0])].append(name)
    for group in names_by_subject.values():
        if len(set(map(normalize_id, group))) > 1:
            return group
    if len(names_by_subject) == len(names) or len(set(map(tuple, token_lists))) < 2:
        return []

    # The first token that varies between names is assumed to identify the subject.
    token_columns = itertools.zip_longest(*token_lists)
    varying_index = next(index for index, column in enumerate(token_columns) if len(set(column)) > 1)
    names_by_prefix = defaultdict(list)
    for name, tokens in zip(names, token_lists, strict=True):
        names_by_prefix[tuple(tokens[: varying_index + 1])].append(name)
    return next((group for group in names_by_prefix.values() if len(group) > 1), [])
