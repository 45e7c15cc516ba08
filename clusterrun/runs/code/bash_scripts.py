"""Has bash run a script as it is in the snapshot.

Every bash reads the file that BASH_ENV names before it opens its script. Ours looks the script up, and starts bash
again on the copy's text, with the same options and arguments. `$0` and `BASH_SOURCE` still name the original, so
whatever the script finds or writes beside itself is in the real folder.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from clusterrun.runs.layout import CodeDir

_RUN_COPY = r"""
clusterrun_run_copy() {
  local copy=$1 word words=() options=()
  shift
  if [ -r /proc/$$/cmdline ]; then
    while IFS= read -r -d '' word; do words+=("$word"); done < /proc/$$/cmdline
    for word in "${words[@]:1:${#words[@]}-$#-2}"; do
      [ "$word" = -- ] || options+=("$word")
    done
  fi
  copy=${BASH_SOURCE[0]%/*}/$copy
  exec "$BASH" ${options[@]+"${options[@]}"} -c 'eval "shift; $(<"$1")"' "$0" "$copy" "$@"
}
"""
_THE_USERS_OWN = """
unset -f clusterrun_run_copy
if [ -r "${CLUSTERRUN_BASH_ENV-}" ]; then . "$CLUSTERRUN_BASH_ENV"; fi
"""


def runnable(script: bytes) -> bytes:
    """The script as `bash -c` must be given it. There BASH_SOURCE is empty, so $0 takes its place."""
    return re.sub(rb"(?<=\$\{)BASH_SOURCE(\[0\])?(?![\w\[])|(?<=\$)BASH_SOURCE\b", b"0", script)


def start_up_file(copies: Mapping[str, str]) -> str:
    """`copies` are paths within the snapshot's folder, by the absolute paths of their scripts."""
    tests = []
    for script, copy in copies.items():
        name = shlex.quote(script.rpartition("/")[2])
        path = shlex.quote(script)
        # The comparisons of text find a script that has been deleted since.
        is_it = f"${{0##*/}} == {name} && ($0 -ef {path} || $0 == {path} || $PWD/${{0#./}} == {path})"
        tests.append(f'  if [[ {is_it} ]]; then clusterrun_run_copy {shlex.quote(copy)} "$@"; fi\n')
    return f'{_RUN_COPY}\nif [ -z "${{BASH_EXECUTION_STRING+given}}" ]; then\n  :\n{"".join(tests)}fi\n{_THE_USERS_OWN}'


def variables(folder: CodeDir, env: Mapping[str, str]) -> dict[str, str]:
    """What to add to the program's environment `env`. A BASH_ENV that it has, as Lmod's, is read after ours."""
    ours = re.sub(r"([$`\\])", r"\\\1", str(folder.bash_env))  # bash expands the value
    return {"BASH_ENV": ours, "CLUSTERRUN_BASH_ENV": env.get("CLUSTERRUN_BASH_ENV", env.get("BASH_ENV", ""))}
