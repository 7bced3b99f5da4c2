"""Whisper's languages, and the ways that people spell them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from shardwright.errors import OptionError

_NAMES = """
    af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian bn=bengali
    bo=tibetan br=breton bs=bosnian ca=catalan cs=czech cy=welsh da=danish de=german el=greek en=english es=spanish
    et=estonian eu=basque fa=persian fi=finnish fo=faroese fr=french gl=galician gu=gujarati ha=hausa haw=hawaiian
    he=hebrew hi=hindi hr=croatian ht=haitian_creole hu=hungarian hy=armenian id=indonesian is=icelandic it=italian
    ja=japanese jw=javanese ka=georgian kk=kazakh km=khmer kn=kannada ko=korean la=latin lb=luxembourgish ln=lingala
    lo=lao lt=lithuanian lv=latvian mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay
    mt=maltese my=myanmar ne=nepali nl=dutch nn=nynorsk no=norwegian oc=occitan pa=punjabi pl=polish ps=pashto
    pt=portuguese ro=romanian ru=russian sa=sanskrit sd=sindhi si=sinhala sk=slovak sl=slovenian sn=shona so=somali
    sq=albanian sr=serbian su=sundanese sv=swedish sw=swahili ta=tamil te=telugu tg=tajik th=thai tk=turkmen
    tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu uz=uzbek vi=vietnamese yi=yiddish yo=yoruba yue=cantonese
    zh=chinese
"""
# Other names, and the ISO codes of the languages that Whisper files under an older or a wider one.
_ALIASES = """
    ca=valencian es=castilian he=iw ht=haitian jw=jv lb=letzeburgesch my=burmese nl=flemish no=nb pa=panjabi
    ps=pushto ro=moldavian ro=moldovan si=sinhalese tl=fil tl=filipino zh=cmn zh=mandarin
"""
# The codes of ISO 639-2 and 639-3, with those of the standard forms of some wider languages.
_THREE_LETTERS = """
    af=afr am=amh ar=ara ar=arb as=asm az=aze az=azj ba=bak be=bel bg=bul bn=ben bo=bod bo=tib br=bre bs=bos ca=cat
    cs=ces cs=cze cy=cym cy=wel da=dan de=deu de=ger el=ell el=gre en=eng es=spa et=est et=ekk eu=eus eu=baq fa=fas
    fa=per fa=pes fi=fin fo=fao fr=fra fr=fre gl=glg gu=guj ha=hau he=heb hi=hin hr=hrv ht=hat hu=hun hy=hye hy=arm
    id=ind is=isl is=ice it=ita ja=jpn jw=jav ka=kat ka=geo kk=kaz km=khm kn=kan ko=kor la=lat lb=ltz ln=lin lt=lit
    lv=lav lv=lvs mg=mlg mg=plt mi=mri mi=mao mk=mkd mk=mac ml=mal mn=mon mn=khk mr=mar ms=msa ms=may ms=zsm mt=mlt
    my=mya my=bur ne=nep ne=npi nl=nld nl=dut nn=nno no=nor no=nob oc=oci pa=pan pl=pol ps=pus pt=por ro=ron ro=rum
    ru=rus sa=san sd=snd si=sin sk=slk sk=slo sl=slv sn=sna so=som sq=sqi sq=alb sr=srp su=sun sv=swe sw=swa sw=swh
    ta=tam te=tel tg=tgk th=tha tk=tuk tl=tgl tr=tur tt=tat uk=ukr ur=urd uz=uzb uz=uzn vi=vie yi=yid yi=ydd yo=yor
    zh=zho zh=chi
"""


def _pairs(table: str) -> list[list[str]]:
    return [entry.replace("_", " ").split("=") for entry in table.split()]


LANGUAGES = {code: name for code, name in _pairs(_NAMES)}
_CODES = {code: code for code in LANGUAGES} | {name: code for code, name in _pairs(_NAMES + _ALIASES)}
_LONG_CODES = {long: code for code, long in _pairs(_THREE_LETTERS)}

# These languages are written without spaces between words.
UNSPACED = frozenset({"ja", "lo", "my", "th", "yue", "zh"})
# For `regex`, the scripts that are written so: Thai, Lao, Khmer and Myanmar (SA), Chinese, Japanese and Tibetan.
UNSPACED_LETTER = r"[\p{lb=SA}\p{Script_Extensions=Han}\p{Hiragana}\p{Katakana}\u30fc\uff01-\uff60\u0f0b\u0f0d]"
_CODE_OR_TOKEN = re.compile(r"[A-Za-z]{2,3}([-_]\w+)*|<\|.+\|>")
_ENGLISH = frozenset({"the", "and", "of", "that", "it", "you", "with", "this", "have", "not", "what", "they", "she"})
_ENGLISH_SHARE = 0.05  # English prose has about three times this.


def looks_english(texts: Iterable[str]) -> bool:
    """Whether `texts` together have as many of the commonest English words as only English has."""
    words = [word for text in texts for word in re.findall(r"\w+", text.lower())]
    return sum(word in _ENGLISH for word in words) > _ENGLISH_SHARE * len(words)


def bare_name(name_or_token: str) -> str:
    """A language's name, code or token ("<|de|>"), in lower case and without a token's brackets."""
    return str(name_or_token).strip().lower().removeprefix("<|").removesuffix("|>")


def possible_language(text: str) -> str:
    """`text`, for a model that is not loaded yet to settle. A name must be Whisper's, but a code may have been added.

    Raises:
        OptionError: It is neither one of Whisper's languages, nor spelled like a code ("kab") or a token.
    """
    return text if _CODE_OR_TOKEN.fullmatch(text.strip()) else language_code(text)


def language_code(name_or_code: str, added: Iterable[str] = ()) -> str:
    """Whisper's code for a language given as a name ("German"), a code ("de", "deu") or a locale ("de-DE", "zh_CN").

    Args:
        name_or_code: The language.
        added: The codes that a model has beyond Whisper's. They win over aliases: "nb" is otherwise "no".

    Raises:
        OptionError: Whisper has no such language.
    """
    codes = _CODES | {code: code for code in added}
    spelled = bare_name(name_or_code)
    for candidate in (spelled, re.split("[-_]", spelled)[0]):
        if code := codes.get(candidate) or _LONG_CODES.get(candidate):
            return code
    close = difflib.get_close_matches(spelled, codes, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "Use a code such as 'de', or a name such as 'German'."
    raise OptionError(f"There is no language {name_or_code!r}. {hint}")
