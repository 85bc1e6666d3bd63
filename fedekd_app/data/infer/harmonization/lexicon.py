"""What the words in clinical files mean, in the languages and abbreviations that hospitals use."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from fedekd_app.data.text import folded, readings, words


def _listed(*groups: str) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(word.replace("_", " ") for word in group.split()) for group in groups)


_NO, _YES = YES_OR_NO = _listed(
    "no n false f 0 absent negative neg - unchecked nein non nee nej nao nie ne falso falsch faux assente negativo",
    "yes y true t 1 present positive pos + checked ja j si s sim oui o tak ano vero wahr vrai presente positivo",
)
SEXES = _listed(
    "f female woman women girl w weiblich frau femme feminin femmina femminile donna femenino mujer feminino v vrouw k",
    "m male man men boy mannlich maennlich mann h homme masculin maschio maschile uomo masculino hombre varon homem",
)
#: Each is the things that one column tells apart, in their order, with the words for each.
_FAMILIES = (
    ("sex", _listed("m mujer mulher", "h hombre homem")),
    ("sex", SEXES),
    ("answer", YES_OR_NO),
    ("life", _listed(
        "alive living survived survivor survival censored vivo viva lebend lebt uberlebt vivant sopravvissuto",
        "dead died death deceased expired non_survivor nonsurvivor morto deceduto muerto fallecido tot verstorben "
        "decede mort obito",
    )),
    ("tumour", _listed("b benign benigno benigne benin gutartig", "m malignant maligno maligne malin bosartig")),
    ("course", _listed(
        "good favourable favorable buono bueno bom gut bon", "poor bad unfavourable unfavorable cattivo scarso malo "
        "mau schlecht mauvais",
    )),
    ("side", _listed("l left os links sinistra gauche izquierda", "r right od rechts destra droite derecha")),
    ("degree", _listed(
        "low mild leicht lieve leve leger", "medium moderate intermediate mittel moderato moderado modere",
        "high severe schwer grave severo",
    )),
    ("habit", _listed(
        "never no non_smoker nonsmoker never_smoker never_smoked non_drinker nie nichtraucher mai non_fumatore nunca "
        "no_fumador jamais non_fumeur",
        "former ex past previous quit ex_smoker exsmoker former_smoker formerly_smoked past_smoker ex_drinker "
        "ex_raucher ex_fumatore ex_fumador exfumador ex_fumeur ancien_fumeur",
        "current yes active smoker smokes current_smoker active_smoker drinker raucher fumatore fumador fumeur",
    )),
    ("stage", _listed("1 i", "2 ii", "3 iii", "4 iv", "5 v")),
)  # fmt: skip
_WELL, _ILL, _EITHER = _listed(
    "alive living survived survivor survival survive benign good favourable favorable normal healthy control well "
    "recovered recovery cured censored discharged stable independent none low mild free nevus nv sano gesund",
    "dead died death deceased expired mortality malignant cancer tumour tumor carcinoma melanoma mel poor bad abnormal "
    "disease diseased ill sick case event relapse relapsed recurrence progression readmitted failure failed infected "
    "dependent high severe pneumonia fracture stroke sepsis malato krank",
    "responder responders response responded success successful remission",
)
_NEGATION = re.compile(r"(?:no|not|non|without|never) (.+)|(?:non|un)(.{5,})|(.+) (?:free|negative|absent)")
_GOOD_NEWS = re.compile(
    r"(?<!not )(?<!non )\b(surviv(ed|e|or|es)|alive|living|recover(ed|y)|cured"
    r"|benign|healthy|normal|good|favou?rable|free)\b"
)
_UNKNOWN = re.compile(
    r"unk(nown)?|missing|refused|pending|uncertain|indeterminate|n/?[kd]|dk|ltfu|lost( to follow.?up)?|withdrawn"
    r"|not (known|done|available|applicable|recorded|assessed|tested)|unbekannt|sconosciuto|desconocido|inconnu"
)
#: The earlier name wins.
TARGETS = (
    "target", "label", "labels", "class", "class name", "outcome", "finding labels", "findings", "finding", "esito",
    "desenlace", "desfecho", "ergebnis", "died", "death", "dead", "mortality", "event", "survived", "readmitted",
    "status", "diagnosis", "dx", "grade", "level", "category", "pathology", "result", "y",
)  # fmt: skip
_HEADERS = _listed(
    "sex gender sesso sexo sexe geschlecht geslacht plec genero genere male female",
    "outcome target label class y result esito desenlace desfecho resultado resultat ergebnis uitkomst wynik",
    "smoker smoking smokes fumatore fumo fumador fumeur raucher tabac",
    "diabetes diabetic dm diabete",
    "hypertension htn ipertensione hipertension hypertonie",
    "died death dead deceased mortality decesso morte muerte tod deces survived alive",
)


def plain(text: str) -> str:
    """Without accents or stray punctuation, and a number in its shortest form."""
    if number := next(iter(readings(text).values()), None):
        return f"{number.normalize() + 0:f}"
    letters = (letter for letter in unicodedata.normalize("NFKD", folded(text)) if not unicodedata.combining(letter))
    bare = re.sub(r"(?<=[a-z])[-_ ]+(?=[a-z])", " ", "".join(letters)).strip(".,;:!*'\"`´ ")
    return "0" if number == 0 else bare or folded(text)


def unknowns(texts: Collection[str]) -> list[str]:
    """The words for "not known", and the codes for it beside a few small numbers."""
    said = {text: plain(text) for text in texts}
    digits = [own for own in said.values() if re.fullmatch(r"[0-8]", own)]
    coded = r"-\d+|9{2,}8?|8{2,}|7{2,}" + "|9" * (max(digits, default="") <= "6")
    return [text for text, own in said.items() if _UNKNOWN.fullmatch(own) or (digits[1:] and re.fullmatch(coded, own))]


def meanings(texts: Collection[str]) -> dict[str, tuple[str, int]]:
    """What each word stands for, where two or more of them belong to one family, which settles that M is male."""
    options = [
        {text: (name, at) for text in texts for at, group in enumerate(groups) if plain(text) in group}
        for name, groups in _FAMILIES
    ]
    best = max(options, key=lambda found: (len(set(found.values())) > 1, len(found)))
    others = list(set(texts) - {*best, *unknowns(texts)})
    if len(set(best.values())) > 1:
        fits = not others or (len(others) == 1 and not readings(others[0]))
        return best if fits else {}
    return best if not others and all(len(plain(text)) > 1 for text in best) else {}


def same_header(first: str, second: str) -> bool:
    return any({plain(words(first)), plain(words(second))} <= group for group in _HEADERS)


def concern(text: str) -> int | None:
    """1 for what a clinician wants to be warned of, -1 for its absence, 0 if unknown, and None if either may be."""
    said = plain(words(text) or text)
    if not _EITHER.isdisjoint(said.split()) or said.removeprefix("non") in _EITHER:
        return None
    if negated := _NEGATION.fullmatch(said):
        return -(concern(next(filter(None, negated.groups()))) or 1)
    for found in (_ILL, _WELL):
        if not found.isdisjoint(said.split()):
            return 1 if found is _ILL else -1
    return (said in _YES) - (said in _NO) if len(said) > 2 else 0


def asks_if_well(header: str) -> bool:
    """Whether a yes in this column is the good news."""
    return bool(_GOOD_NEWS.search(words(header)))


def asks_in_reverse(header: str) -> bool:
    """Whether a yes in this column is what is usually written 0: alive, female, or not a smoker."""
    said = words(header)
    negated = re.match(r"(no(?! of)|not|non|never|without) |non(?=smok)", said)
    return bool(negated or asks_if_well(header) or not {"female", "woman"}.isdisjoint(said.split()))


def is_tick(text: str) -> bool:
    return plain(text) in _YES | {"x", "✓", "✔", "*"}


def in_order(texts: Iterable[str]) -> list[str]:
    """Numbers by their size, or words with the negative first."""
    texts = list(texts)
    if all(map(readings, texts)):
        return sorted(texts, key=lambda text: (next(iter(readings(text).values())), text))
    meant = meanings(texts)
    negative = {text for text in texts if (meant[text][1] == 0 if text in meant else concern(text) == -1)}
    return sorted(texts, key=lambda text: (text not in negative, folded(text)))
