#!/usr/bin/python3
"""Compares our public headers with UCX's: every constant, size, offset and type.

Usage: compare_headers.py OUR_INCLUDE_DIR THEIR_INCLUDE_DIR

probe.c is compiled against each. The facts are read from its debug information and its output,
so there is no list to keep up to date.

Against the same API version, the UCP names must be the same set. Against an older one, ours may
have more names, and members at the ends of structs. UCS, UCM and UCT have much that is not part of
the UCP API: there the names on both sides are compared.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.dwarf.die import DIE
from elftools.elf.elffile import ELFFile

Facts = dict[str, Any]

PROBE = Path(__file__).with_name("probe.c")
COMPILER = os.environ.get("CC", "gcc").split()
API_MINOR = 22
BASE_HEADERS = ["ucm/api/ucm.h", "ucp/api/ucp.h", "uct/api/uct.h", "ucs/debug/log_def.h"]
# UCX changes these between releases, so they are compared with the one that we follow.
RELEASE_HEADERS = [
    "ucp/api/device/ucp_host.h",
    "ucs/config/parser.h",
    "ucs/datastruct/mpool.h",
    "ucs/datastruct/pgtable.h",
    "ucs/debug/memtrack.h",
    "ucs/memory/memtype_cache.h",
    "ucs/sys/sock.h",
    "ucs/sys/string.h",
    "ucs/type/class.h",
    "ucs/type/spinlock.h",
]
PUBLIC = re.compile(r"uc[mpst]_", re.IGNORECASE)
UCP = re.compile(r"(\w+ )?ucp_", re.IGNORECASE)
AGGREGATES = {
    "DW_TAG_structure_type": "struct",
    "DW_TAG_union_type": "union",
    "DW_TAG_enumeration_type": "enum",
}
# Values that UCX itself changes from one release to the next.
PER_RELEASE = re.compile(
    r"(UCP_API_(MINOR|VERSION)|UCT_API|UCT_VERNO_(MINOR|PATCH)|UCS_MEMORY_TYPE_(LAST|UNKNOWN))$"
    r"|(struct )?ucs_config_parser"
)
# Our headers say why each of these differs.
ON_PURPOSE = {"UCT_VERNO_MAJOR", "UCT_VERNO_PATCH", "ucs_memtype_cache_update"}


def attribute(die: DIE, name: str) -> Any:
    found = die.attributes.get(f"DW_AT_{name}")
    value = found.value if found else None
    return value.decode() if isinstance(value, bytes) else value


def type_of(die: DIE) -> DIE | None:
    return die.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in die.attributes else None


def spell(die: DIE | None, alias: str | None = None) -> str:
    """A type with its typedefs resolved. An anonymous aggregate goes by its typedef's name."""
    if die is None:
        return "void"
    if die.tag == "DW_TAG_typedef":
        return spell(type_of(die), attribute(die, "name"))
    if die.tag in AGGREGATES:
        return f"{AGGREGATES[die.tag]} {attribute(die, 'name') or alias or '{}'}"
    if die.tag == "DW_TAG_pointer_type":
        return spell(type_of(die)) + " *"
    if die.tag == "DW_TAG_const_type":
        return spell(type_of(die)) + " const"
    if die.tag == "DW_TAG_array_type":
        bounds = [attribute(child, "upper_bound") for child in die.iter_children()]
        return f"{spell(type_of(die))}, last index {bounds}"
    if die.tag == "DW_TAG_subroutine_type":
        children = die.iter_children() if attribute(die, "prototyped") else []
        parameters = [spell(type_of(child)).removesuffix(" const") for child in children]
        return f"{spell(type_of(die))} ({', '.join(parameters)})"
    return str(attribute(die, "name") or die.tag)


def layout(die: DIE, name: str) -> Iterator[tuple[str, Any]]:
    """The size of an aggregate, and the offset and type of each member."""
    if attribute(die, "declaration"):
        return
    yield f"{name}: size", attribute(die, "byte_size")
    for member in die.iter_children():
        if member.tag == "DW_TAG_member":
            path, kind = f"{name}.{attribute(member, 'name')}", type_of(member)
            yield path, (attribute(member, "data_member_location") or 0, spell(kind))
            if kind is not None and kind.tag in AGGREGATES and not attribute(kind, "name"):
                yield from layout(kind, path)


def declared(die: DIE) -> Iterator[tuple[str, Any]]:
    name = attribute(die, "name") or ""
    if die.tag == "DW_TAG_variable" and name.startswith("function_"):
        yield name.removeprefix("function_"), spell(type_of(die))
    elif not PUBLIC.match(name):
        return
    elif die.tag == "DW_TAG_enumerator":
        yield name, attribute(die, "const_value")
    elif die.tag in AGGREGATES:
        yield from layout(die, spell(die))
    elif die.tag == "DW_TAG_typedef":
        yield name, spell(die)
        target = type_of(die)
        if target is not None and target.tag in AGGREGATES and not attribute(target, "name"):
            yield from layout(target, spell(die))


def compile_with(include: str, *arguments: str | Path, source: str | None = None) -> str:
    command = [*COMPILER, "-w", f"-I{include}", *arguments]
    return subprocess.run(command, input=source, text=True, stdout=subprocess.PIPE, check=True).stdout


def mention_names(include: str, headers: str, folder: Path) -> list[str]:
    """Statements that bring every function and every numeric macro into the probe."""
    macros = compile_with(include, "-E", "-dM", "-xc", "-", source=headers)
    numeric = r"^#define (UC[MPST]_\w+) (?:\(*\d|\(*sizeof|UC[PT]_VERSION\(|UINT64_MAX|NULL)"
    listing = folder / "functions"
    compile_with(include, "-fsyntax-only", "-aux-info", listing, "-xc", "-", source=headers)
    functions = re.findall(r"\*/ (?:extern|static) [^(]*?\b(uc[mpst]_\w+) \(", listing.read_text())
    return [f"SHOW({name});" for name in re.findall(numeric, macros, re.MULTILINE)] + [
        f"__typeof__({name}) *function_{name};" for name in sorted(set(functions))
    ]


def api_minor(include: str) -> int:
    source = "#include <ucp/api/ucp_version.h>\nUCP_API_MINOR\n"
    return int(compile_with(include, "-E", "-P", "-xc", "-", source=source).split()[-1])


def facts(include: str) -> Facts:
    # The compiler would quietly fall back on the system's headers.
    if not Path(include, "ucp/api/ucp.h").is_file():
        sys.exit(f"{include} has no ucp/api/ucp.h")
    found: Facts = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        is_current = api_minor(include) == API_MINOR
        wanted = BASE_HEADERS + (RELEASE_HEADERS if is_current else [])
        headers = "".join(f"#include <{header}>\n" for header in wanted)
        (folder / "headers.h").write_text(headers)
        names = folder / "names.h"
        names.write_text("\n".join(mention_names(include, headers, folder)) + "\n")
        program = folder / "probe"
        debug = ["-gdwarf-4", "-fno-eliminate-unused-debug-types"]
        generated = ["-include", f"{folder}/headers.h", f'-DNAMES="{names}"']
        compile_with(include, *debug, *generated, "-o", program, PROBE)
        case = ""
        for line in subprocess.check_output([program], text=True).splitlines():
            if line.startswith("#"):
                case = line[1:]
            else:
                expression, value = line.split("\t")
                found[expression + case] = int(value)
        with program.open("rb") as stream:
            for unit in ELFFile(stream).get_dwarf_info().iter_CUs():
                for die in unit.iter_DIEs():
                    found.update(declared(die))
    return found


def differences(ours: Facts, theirs: Facts) -> Iterator[str]:
    older = theirs["UCP_API_VERSION"] < ours["UCP_API_VERSION"]
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours:
            if UCP.match(name):
                yield f"{name}: missing from our headers"
        elif name not in theirs:
            if UCP.match(name) and not older:
                yield f"{name}: only in our headers"
        elif ours[name] != theirs[name]:
            grew = name.startswith("struct") and name.endswith("size") and ours[name] > theirs[name]
            if not (older and (grew or PER_RELEASE.match(name))) and name not in ON_PURPOSE:
                yield f"{name}: ours {ours[name]}, theirs {theirs[name]}"


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    ours, theirs = facts(sys.argv[1]), facts(sys.argv[2])
    wrong = list(differences(ours, theirs))
    shared = len(ours.keys() & theirs.keys())
    print(f"{shared} facts compared with API 1.{theirs['UCP_API_MINOR']}, {len(wrong)} differ")
    print(*wrong, sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
