"""Reading enums from a header. The C compiler says what is right."""

import subprocess
from pathlib import Path

from hal_mlu.bindings.header import read_enumerators

ENUMS = Path(__file__).parent / "standin" / "enums"
AWKWARD = r"""
/* enum { A = 9 }; */
#define MARK_DEPRECATED(name) name
typedef enum named {
  A, /*!< with a comma, and a } brace */
  B = 0x10u, // C = 1,
  MARK_DEPRECATED(C),
  D = -1,
  E = (1 << 4) | 3,
  F = \
      B + 010,
  G
} named_t;
void function(enum named value);
struct { enum named field; } variable;
"""


def test_values_are_those_that_the_compiler_gives(tmp_path):
    text = AWKWARD + "".join((ENUMS / name).read_text() for name in ("cnnl_core.h", "shuffled.h"))
    values = read_enumerators(text)
    assert {*"ABCDEFG", "CNNL_SOFTMAX_LOG", "CNNL_CAST_BOOL_TO_FLOAT"} <= values.keys()
    claims = "".join(f'_Static_assert({name} == {n}, "");\n' for name, n in values.items())
    source = tmp_path / "claims.c"
    source.write_text(f'{AWKWARD}#include "shuffled.h"\n{claims}')
    subprocess.run(["cc", "-fsyntax-only", f"-I{ENUMS}", source], check=True)


def test_a_value_that_cannot_be_known_is_left_out_and_so_are_those_counted_from_it():
    text = """
    enum { A, B = SOME_MACRO, C, D = 7, E, ODD(F), G };
    enum { H,
    #ifdef EXTRA
           I,
    #endif
           J, K = 5 };
    #if OLD
    enum { L = 1 };
    #else
    enum { L = 2 };
    #endif
    """
    assert read_enumerators(text) == {"A": 0, "D": 7, "E": 8, "H": 0, "K": 5}
