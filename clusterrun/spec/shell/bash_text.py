"""Says how bash will read each character of a script: as code, inside quotes, as a comment. Standard library only."""

import enum
import re


class Context(enum.Enum):
    CODE = enum.auto()  # unquoted, at the top level
    NESTED = enum.auto()  # unquoted, inside parentheses or backticks
    ESCAPED = enum.auto()  # a backslash, and the character after it
    DOUBLE = enum.auto()
    SINGLE = enum.auto()
    ANSI = enum.auto()  # $'...'
    ARITHMETIC = enum.auto()
    COMMENT = enum.auto()
    DOCUMENT = enum.auto()  # a here-document's lines, where bash expands
    LITERAL_DOCUMENT = enum.auto()


_HERE_DOCUMENT = re.compile(r"<<(-?)[ \t]*((?:'[^'\n]*'|\"[^\"\n]*\"|[^\s;&|<>()'\"])+)")
_CASE_WORD = re.compile(r"case(?=\s+\S+\s+in\b)|esac\b")
_SINGLE = re.compile(r"'[^']*'?")
_ANSI = re.compile(r"\$'(?:\\.|[^'\\])*'?", re.DOTALL)
_WORD_BREAKS = " \t\n;&|()"


def contexts(script: str) -> list[Context]:
    """The context of each character of a script. Quotes and brackets count as part of what they enclose."""
    return _scan(script).marks


def skeleton(script: str) -> str:
    """The top level of a script, character for character, so that a regular expression can search it.

    What is quoted or nested becomes `x`. Comments, here-documents and continued line ends become spaces.
    """
    scanner = _scan(script)
    chars = [char if mark is Context.CODE else "x" for char, mark in zip(script, scanner.marks, strict=True)]
    for start, end in scanner.blanks:
        chars[start:end] = " " * (end - start)
    return "".join(chars)


def _scan(script: str) -> "_Scanner":
    scanner = _Scanner(script)
    try:
        scanner.scan_code(Context.CODE, closer=None)
    except RecursionError:  # brackets nested without end; the rest counts as inside them
        scanner.take(len(script), Context.NESTED)
    return scanner


class _Scanner:
    """Reads a script from left to right, and appends each character's context to `marks`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.marks: list[Context] = []
        self.blanks: list[tuple[int, int]] = []  # spans that hold no word of a top-level command
        self._documents: list[re.Match[str]] = []  # announced on this line; they begin on the next

    @property
    def position(self) -> int:
        return len(self.marks)

    def sees(self, prefix: str) -> bool:
        return self.text.startswith(prefix, self.position)

    def take(self, count: int, context: Context) -> None:
        """Marks the next `count` characters, and so moves past them."""
        self.marks += [context] * min(count, len(self.text) - self.position)

    def scan_code(self, context: Context, closer: str | None) -> None:
        """Scans unquoted code up to and including `closer`, or else to the end of the script."""
        open_cases = 0  # inside `case`, a pattern ends in a `)` that closes no bracket
        while self.position < len(self.text):
            start = self.position
            if closer and self.sees(closer) and not open_cases:
                self.take(1, context)
                return
            before = self.text[start - 1] if start else "\n"
            starts_word = before == "\n" or (before in _WORD_BREAKS and self.marks[-1] is not Context.ESCAPED)
            if self._scan_expansion():
                if context is Context.CODE and self.text[start : self.position] in ("\\\n", "\\"):
                    self.blanks.append((start, self.position))
                continue
            if quoted := _ANSI.match(self.text, self.position) or _SINGLE.match(self.text, self.position):
                self.take(len(quoted[0]), Context.ANSI if self.sees("$") else Context.SINGLE)
            elif self.sees('"'):
                self._scan_double_quotes()
            elif starts_word and self.sees("#") and before != ")":
                end = self.text.find("\n", self.position)
                self.take(end - self.position if end >= 0 else len(self.text), Context.COMMENT)
                if context is Context.CODE:
                    self.blanks.append((start, self.position))
            elif starts_word and self.sees("(("):
                self._scan_arithmetic()
            elif self.sees("("):
                self.take(1, Context.NESTED)
                self.scan_code(Context.NESTED, ")")
            elif self.sees("<<<"):
                self.take(3, context)
            elif announced := _HERE_DOCUMENT.match(self.text, self.position):
                self._documents.append(announced)
                self.take(len(announced[0]), context)
            elif self.sees("\n"):
                self.take(1, context)
                self._scan_here_documents()
                if context is Context.CODE:  # the command's line ends only after its documents
                    if self.text.endswith("\n", 0, self.position):
                        self.marks[-1] = context
                        self.blanks.append((start, self.position - 1))
                    else:
                        self.blanks.append((start, self.position))
            else:
                if starts_word and (word := _CASE_WORD.match(self.text, self.position)):
                    open_cases = max(0, open_cases + (1 if word[0] == "case" else -1))
                self.take(1, context)

    def _scan_expansion(self) -> bool:
        """Scans an escape, `$(...)`, `$((...))` or backticks, if one begins here. Returns whether one did.

        Bash reads these alike in code, in double quotes and in a here-document.
        """
        if self.sees("\\"):
            self.take(2, Context.ESCAPED)
        elif self.sees("$(("):
            self._scan_arithmetic()
        elif self.sees("$("):
            self.take(2, Context.NESTED)
            self.scan_code(Context.NESTED, ")")
        elif self.sees("`"):
            self.take(1, Context.NESTED)
            self.scan_code(Context.NESTED, "`")
        else:
            return False
        return True

    def _scan_double_quotes(self) -> None:
        self.take(1, Context.DOUBLE)
        while self.position < len(self.text) and not self.sees('"'):
            if not self._scan_expansion():
                self.take(1, Context.DOUBLE)
        self.take(1, Context.DOUBLE)

    def _scan_arithmetic(self) -> None:
        self.take(3 if self.sees("$") else 2, Context.ARITHMETIC)
        depth = 2
        while depth and self.position < len(self.text):
            if not self._scan_expansion():
                if self.sees("("):
                    depth += 1
                elif self.sees(")"):
                    depth -= 1
                self.take(1, Context.ARITHMETIC)

    def _scan_here_documents(self) -> None:
        """Scans the here-documents that the last line announced. A quoted delimiter makes one literal."""
        announced = self._documents
        self._documents = []
        for strips_tabs, word in (match.groups() for match in announced):
            delimiter = re.sub(r"['\"\\]", "", word)
            indent = r"\t*" if strips_tabs else ""
            last_line = re.compile(rf"^{indent}{re.escape(delimiter)}$\n?", re.MULTILINE).search(
                self.text, self.position
            )
            end = last_line.end() if last_line else len(self.text)
            if delimiter != word:
                self.take(end - self.position, Context.LITERAL_DOCUMENT)
            while self.position < end:
                if not self._scan_expansion():
                    self.take(1, Context.DOCUMENT)
