"""The closed word lists that the extractors share. All are folded to lower case."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = _words("a an the")
POSSESSIVES = _words("his her its their my your our")
DETERMINERS = ARTICLES | POSSESSIVES | _words("this that these those some another each every both")
COUNTS = _words(
    "one two three four five six seven eight nine ten eleven twelve dozen hundred several many "
    "few multiple"
)
# Words that no phrase ends on.
JOINERS = ARTICLES | _words("and or of in on at to with by from his its their is are wearing while")
PERSONAL = _words("he she they")
PRONOUNS = PERSONAL | _words("it him her them")
MALE = _words(
    """man boy guy 1boy male king gentleman father prince husband son brother grandfather grandpa
    uncle dad groom lord duke emperor monk businessman fisherman policeman cowboy waiter"""
)
FEMALE = _words(
    """woman girl lady 1girl female queen mother princess wife daughter sister grandmother grandma
    aunt mom bride duchess countess empress nun witch businesswoman maid maiden waitress actress
    sorceress goddess priestess heroine ballerina mermaid"""
)
# Nouns that, after a relation word, are part of it: "on top of", "to the left of".
PLACES = _words(
    "left right top bottom front back side sides middle center centre edge end corner rear base "
    "foreground background distance"
)
AMOUNTS = _words(
    "group pair couple bunch lot lots set number variety kind type collection dozens hundreds"
)
# Nouns that name nothing that a picture could hold in one place.
ABSTRACT = _words(
    """night day daytime nighttime dawn dusk morning evening noon midnight time year years century
    era future past life way ways fun work winter summer autumn theme effect effects words text"""
)
COLOURS = _words(
    """red green blue yellow black white grey gray brown beige orange pink purple teal navy
    turquoise cream tan lavender crimson violet cyan magenta maroon gold golden silver blonde
    blond auburn aqua amber scarlet indigo"""
)
# Nouns that describe the noun after them.
LOOKS = COLOURS | _words(
    """metal wood glass plastic rubber leather fabric stone brick marble steel iron copper bronze
    brass chrome paper cardboard ceramic porcelain concrete wool silk satin velvet cotton denim
    lace fur straw crystal clay wicker granite neon square oval round diamond teardrop
    crescent pearl"""
)

# Words about the picture, not about a thing in it. They are never entities or attributes.
_STYLE = _words(
    """masterpiece quality resolution res highres absurdres lowres definition hd uhd hq hdr rtx
    detail details detailed hyperdetailed realistic photorealistic hyperrealistic realism
    photorealism hyperrealism lifelike cinematic aesthetic aesthetics bokeh dof lighting
    illumination render rendering rendered octane vray unreal raytracing artstation deviantart
    cgsociety behance pixiv trending style styled composition contrast exposure aperture vignette
    aberration dslr photography photoshoot cinematography artwork lineart chiaroscuro
    volumetric isometric closeup viewer solo score sfw nsfw watermark atmosphere ambience mood
    vibe vibes tones hues saturation sharpness focus perspective angle pose scattering"""
)
_TECHNICAL = re.compile(r"\d+(k|mm|p|d|bit|fps)?|f\d+")
# Names of a medium: things only when they stand in the scene, as in "a painting on the wall".
MEDIA = _words(
    """photo photograph picture image painting portrait illustration drawing sketch shot view
    still art poster print snapshot screenshot depiction scene up selfie watercolor watercolour
    cartoon anime comic wallpaper logo icon design concept"""
)
# What a subject is made of or wears, and what it stands in or before.
_PARTS = _words(
    """hair eye skin lip beard mustache moustache wing tail horn ear fur face head hand arm leg
    foot feet neck nose ponytail braid freckle tattoo dress shirt skirt jacket coat hoodie sweater
    suit armor armour robe cloak cape kimono uniform vest apron gown scarf hat cap helmet crown
    mask tie belt necklace ribbon blouse raincoat collar pants jeans shorts trousers boot shoe
    sneaker glove sock glasses sunglasses earring sandal sleeve goggles"""
)
_SCENERY = _words(
    """background backdrop forest beach desert city street field meadow garden park kitchen bedroom
    room library classroom cave mountain lake river ocean sea sky village alley rooftop cafe market
    jungle valley road floor ground grass snow sand water office wall hill cloud sunset sunlight
    light shadow rain fog mist space landscape studio"""
)
# The commonest words of other languages that are not English words too.
FOREIGN = _words(
    """der das ein eine einen einem einer und mit auf neben le les une et avec dans sur des du el
    los las un una uno unos y con sobre del al um uma com em na e il gli di della een het en och
    ett z ve bir de la"""
)


_SAME = {
    "grey": "gray", "wooden": "wood", "golden": "gold", "blonde": "blond", "men": "man",
    "women": "woman", "children": "child", "people": "person", "mice": "mouse", "feet": "foot",
    "teeth": "tooth", "leaves": "leaf", "knives": "knife", "wolves": "wolf", "shelves": "shelf",
    "lying": "lay", "lies": "lay", "lie": "lay", "has": "have", "seated": "sit", "sat": "sit",
    "worn": "wear", "held": "hold", "hung": "hang", "stood": "stand", "1girl": "girl",
    "2girls": "girl", "1boy": "boy", "2boys": "boy",
}  # fmt: skip


def stem(word: str) -> str:
    """A rough form that a word shares with its inflections."""
    bare = re.sub(r"(?<=...)(ing|ed|es|(?<!s)s|e)$", "", _SAME.get(word, word))
    return re.sub(r"(?<=.)(.)\1$|(?<=..)[eiy]$", lambda match: match[1] or "", bare)


def is_style(word: str) -> bool:
    return word in _STYLE or bool(_TECHNICAL.fullmatch(word))


def is_part(word: str) -> bool:
    return word in _PARTS or word.removesuffix("s") in _PARTS


def is_scenery(word: str) -> bool:
    return word.removesuffix("s") in _SCENERY or word in _SCENERY
