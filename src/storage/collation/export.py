"""Writes icu72.msgpack: the collations of ICU 72.1, in the form that the icu_collator crate reads.

It needs Debian 12's libicu72 and icu-devtools, and msgpack from PyPI. Its argument is the file
source/data/in/coll/ucadata-unihan-icu4x.icu of the same ICU's source.
"""

import ctypes
import struct
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack

NORMALIZATION_MODE = 4
ON = 17
POINTER = ctypes.c_void_p
LIBRARY = ctypes.CDLL("libicui18n.so.72")
# ICU lists no locale that is only another name for one that it does list.
ALIASES = """ars in iw mo no_NO sh sr_BA sr_ME sr_RS zh_CN zh_HK zh_MO zh_SG zh_TW""".split()


def icu(name: str, result: Any, *arguments: object) -> Any:
    """Calls a function whose last argument is a status. Gives None if that is an error."""
    function, status = getattr(LIBRARY, f"{name}_72"), ctypes.c_int(0)
    function.restype = result
    value = function(*arguments, ctypes.byref(status))
    if status.value > 0:
        return None
    return POINTER(value) if result is POINTER else value


def names(enumeration: POINTER) -> Iterator[str]:
    while name := icu("uenum_next", ctypes.c_char_p, enumeration, None):
        yield name.decode()


def rules(locale: str) -> Iterator[tuple[str, str]]:
    """Each kind of collation that the locale defines, with its rules."""
    bundle = icu("ures_openDirect", POINTER, b"ICUDATA-coll", locale.encode())
    kinds = bundle and icu("ures_getByKey", POINTER, bundle, b"collations", None)
    while kinds and (kind := icu("ures_getNextResource", POINTER, kinds, None)):
        length = ctypes.c_int(0)
        if text := icu("ures_getStringByKey", POINTER, kind, b"Sequence", ctypes.byref(length)):
            name = icu("ures_getKey", ctypes.c_char_p, kind).decode()
            yield name, ctypes.string_at(text, 2 * length.value).decode("utf-16-le")


def source(locale: str) -> str:
    """What genrb compiles."""

    def quoted(text: str) -> str:
        # The parser of genrb drops a lone backslash before a quote, however it is written.
        return "".join(
            c if c.isalnum() else f"\\U{ord(c):08X}" for c in text.replace("'\\'", r"\\")
        )

    kinds = (
        f'{name}{{Sequence{{"{quoted(text)}"}}Version{{"42"}}}}' for name, text in rules(locale)
    )
    return f"{locale}{{collations{{{''.join(kinds)}}}}}"


def packed(code: str, numbers: list[int]) -> bytes:
    mask = (1 << 8 * struct.calcsize(code)) - 1
    return struct.pack(f"<{len(numbers)}{code}", *(number & mask for number in numbers))


def convert(part: str, table: dict[str, Any]) -> list[object]:
    """The fields of the crate's struct for this part, in their order."""
    if part == "data":
        trie = table["trie"]
        keys = "highStart shifted12HighStart index3NullOffset dataNullOffset nullValue".split()
        header = [*(trie[key] for key in keys), ["Fast", "Small"][trie["type"]]]
        return [
            [header, packed("H", trie["index"]), packed("I", trie["data_32"])],
            packed("Q", table["ces"]),
            packed("I", table["ce32s"]),
            packed("H", table["contexts"]),
        ]
    if part == "reord":
        ranges = packed("I", table["reorder_ranges"])
        return [table["min_high_no_reorder"], packed("B", table["reorder_table"]), ranges]
    if part == "prim":
        return [packed("H", table["last_primaries"]), table["numeric_primary"]]
    if part == "dia":
        return [packed("H", table["secondaries"])]
    return [packed("I", table["ce32s"])] if part == "jamo" else [table["bits"]]


def resolve(locale: str, kind: str) -> tuple[str, bool]:
    """The name of the tables that ICU takes for this request, and whether it then normalises."""
    request = (f"{locale}@collation={kind}" if kind else locale).encode()
    found = ctypes.create_string_buffer(200)
    icu("ucol_getFunctionalEquivalent", ctypes.c_int, found, 200, b"collation", request, None)
    holder, _, own_kind = found.value.decode().partition("@collation=")
    kinds = icu("ucol_getKeywordValuesForLocale", POINTER, b"collation", holder.encode(), 0)
    default = next(names(kinds))
    collator = icu("ucol_open", POINTER, request)
    normalises = icu("ucol_getAttribute", ctypes.c_int, collator, NORMALIZATION_MODE) == ON
    holder = icu("ucol_getLocaleByType", ctypes.c_char_p, collator, 0).decode().partition("@")[0]
    return f"{holder or 'root'}_{own_kind or default}", normalises


def main(root_data: str) -> None:
    locales = ["root", *names(icu("ucol_openAvailableLocales", POINTER))]
    requests = {}
    for locale in locales + ALIASES:
        requests[locale] = resolve(locale, "")
        kinds = names(
            icu("ucol_getKeywordValuesForLocale", POINTER, b"collation", locale.encode(), 0)
        )
        others = ((kind, resolve(locale, kind)) for kind in kinds)
        requests.update((f"{locale}@{kind}", it) for kind, it in others if it != requests[locale])

    tables = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for locale in locales:
            (folder / f"{locale}.txt").write_text(source(locale), encoding="utf-8")
        files = [f"{locale}.txt" for locale in locales]
        options = ["-X", "--ucadata", root_data, "-e", "utf-8", "-s", name, "-d", name]
        subprocess.run(["genrb", "-q", *options, *files], check=True)
        for used in sorted({used for used, _ in requests.values()}):
            assert (folder / f"{used}_meta.toml").exists(), used
            for path in sorted(folder.glob(f"{used}_*.toml")):
                fields = convert(path.stem.rpartition("_")[2], tomllib.loads(path.read_text()))
                tables[path.stem] = msgpack.packb(fields)
    Path(__file__).with_name("icu72.msgpack").write_bytes(msgpack.packb([requests, tables]))


if __name__ == "__main__":
    main(sys.argv[1])
