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
    """One entry for each character. Quotes and brackets count as part of what they enclose."""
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
        scanner.code(Context.CODE, closer=None)
    except RecursionError:
        scanner.take(len(script), Context.NESTED)
    return scanner


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.marks: list[Context] = []
        self.blanks: list[tuple[int, int]] = []  # spans that hold no word of a top-level command
        self._documents: list[re.Match[str]] = []  # announced on this line; they begin on the next

    @property
    def at(self) -> int:
        return len(self.marks)

    def sees(self, prefix: str) -> bool:
        return self.text.startswith(prefix, self.at)

    def take(self, count: int, context: Context) -> None:
        self.marks += [context] * min(count, len(self.text) - self.at)

    def code(self, context: Context, closer: str | None) -> None:
        open_cases = 0  # their patterns end in a `)` that closes nothing
        while self.at < len(self.text):
            start = self.at
            if closer and self.sees(closer) and not open_cases:
                self.take(1, context)
                return
            before = self.text[start - 1] if start else "\n"
            starts_word = before == "\n" or (before in _WORD_BREAKS and self.marks[-1] is not Context.ESCAPED)
            if self._expansion():
                if context is Context.CODE and self.text[start : self.at] in ("\\\n", "\\"):
                    self.blanks.append((start, self.at))
                continue
            if quoted := _ANSI.match(self.text, self.at) or _SINGLE.match(self.text, self.at):
                self.take(len(quoted[0]), Context.ANSI if self.sees("$") else Context.SINGLE)
            elif self.sees('"'):
                self._double_quotes()
            elif starts_word and self.sees("#") and before != ")":
                end = self.text.find("\n", self.at)
                self.take(end - self.at if end >= 0 else len(self.text), Context.COMMENT)
                if context is Context.CODE:
                    self.blanks.append((start, self.at))
            elif starts_word and self.sees("(("):
                self._arithmetic()
            elif self.sees("("):
                self.take(1, Context.NESTED)
                self.code(Context.NESTED, ")")
            elif self.sees("<<<"):
                self.take(3, context)
            elif announced := _HERE_DOCUMENT.match(self.text, self.at):
                self._documents.append(announced)
                self.take(len(announced[0]), context)
            elif self.sees("\n"):
                self.take(1, context)
                self._here_documents()
                if context is Context.CODE:  # the command's line ends only after its documents
                    if ends_line := self.text.endswith("\n", 0, self.at):
                        self.marks[-1] = context
                    self.blanks.append((start, self.at - ends_line))
            else:
                if starts_word and (word := _CASE_WORD.match(self.text, self.at)):
                    open_cases = max(0, open_cases + (1 if word[0] == "case" else -1))
                self.take(1, context)

    def _expansion(self) -> bool:
        """Takes what bash reads alike in code, in double quotes and in a here-document."""
        if self.sees("\\"):
            self.take(2, Context.ESCAPED)
        elif self.sees("$(("):
            self._arithmetic()
        elif self.sees("$("):
            self.take(2, Context.NESTED)
            self.code(Context.NESTED, ")")
        elif self.sees("`"):
            self.take(1, Context.NESTED)
            self.code(Context.NESTED, "`")
        else:
            return False
        return True

    def _double_quotes(self) -> None:
        self.take(1, Context.DOUBLE)
        while self.at < len(self.text) and not self.sees('"'):
            if not self._expansion():
                self.take(1, Context.DOUBLE)
        self.take(1, Context.DOUBLE)

    def _arithmetic(self) -> None:
        self.take(3 if self.sees("$") else 2, Context.ARITHMETIC)
        depth = 2
        while depth and self.at < len(self.text):
            if not self._expansion():
                depth += self.sees("(") - self.sees(")")
                self.take(1, Context.ARITHMETIC)

    def _here_documents(self) -> None:
        announced, self._documents = self._documents, []
        for strips_tabs, word in (match.groups() for match in announced):
            delimiter = re.sub(r"['\"\\]", "", word)
            indent = r"\t*" if strips_tabs else ""
            last_line = re.compile(rf"^{indent}{re.escape(delimiter)}$\n?", re.MULTILINE).search(self.text, self.at)
            end = last_line.end() if last_line else len(self.text)
            if delimiter != word:
                self.take(end - self.at, Context.LITERAL_DOCUMENT)
            while self.at < end:
                if not self._expansion():
                    self.take(1, Context.DOCUMENT)
