"""Which lines are still to run, and whether an existing output belongs to this input."""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterator

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.prompt_file.reader import PromptFile
from optimum_gen_hpu.tools.prompt_file.rows import Row, plain_name

from . import records
from .lines import BadLine, Json, Line, LineParser, OpenAiParser, input_hash, suggestion
from .output_file import OutputFile
from .settings import check_unchanged

logger = logging.getLogger(__name__)


class Worklist:
    def __init__(
        self, source: PromptFile, parser: LineParser | OpenAiParser, check: Callable[[Line], Line]
    ) -> None:
        """`check` gets the lines that are still to run, and may find a further fault in one."""
        self._source = source
        self._parser = parser
        self._check = check
        self.total = 0
        self.done = 0
        self.runnable = 0
        self.first_bad: BadLine | None = None
        self._kept_bytes = 0
        self._needs_copy = False
        # SQLite keeps a nameless database in a temporary file, so memory stays bounded for any input.
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE done (line INTEGER PRIMARY KEY, hash TEXT)")
        self._index.execute("CREATE TABLE ids (id TEXT, line INTEGER)")

    def close(self) -> None:
        self._index.close()

    def take_over(self, output: OutputFile, settings: Json | None) -> None:
        """Note the results in `output`, which must have been made with `settings`, if given."""
        wanted = json.loads(json.dumps(settings))  # as a record has them, with strings for keys
        for position, row in enumerate(output.rows(), 1):
            record = records.decode(row)
            if record is None and row.strip() and not records.is_torn(row):
                raise UsageError(
                    f"cannot resume {output.path}: its line {position} is not a version {records.VERSION} "
                    "record of this command. If it is damaged, delete that line"
                )
            if record is None or record.has_failed:
                # Only a torn last record can be dropped by truncating the file.
                if row.endswith(b"\n") or record is not None:
                    self._needs_copy = True
                continue
            if wanted is not None:
                check_unchanged(output.path, record.settings, wanted)
            self._note_done(output.path, record)
            self._kept_bytes += len(row)
            if not row.endswith(b"\n"):
                self._needs_copy = True

    def survey(self) -> None:
        """Read the whole input, so that its mistakes show before the model loads."""
        for line in self._source.rows():
            parsed = self._parser.parse(line)
            self.total += 1
            if parsed.id is not None:
                self._index.execute("INSERT INTO ids VALUES (?, ?)", (json.dumps(parsed.id), parsed.line))
            if not self._is_done(line):
                parsed = self._check(parsed)
                if not isinstance(parsed, BadLine):
                    self.runnable += 1
                elif self.first_bad is None:
                    self.first_bad = parsed
        if not self.total:
            raise UsageError(f"{self._source.name} holds no prompts")
        self._check_none_gone()

    def report(self) -> None:
        source = self._source
        bad = self.total - self.done - self.runnable
        counts = f"{self.runnable} to run, {self.done} done, {bad} invalid"
        logger.info("Read %s as %s in %s: %s.", source.name, source.format, source.encoding, counts)
        if self.first_bad and self.runnable:
            logger.warning("First invalid is line %d: %s", self.first_bad.line, self.first_bad.error)
        for key in sorted(self._parser.unused):
            hint = " It needs --lora." if plain_name(key) == "adapter" else suggestion(key)
            logger.warning("The column %r is not used.%s", key, hint)
        source.warn_of_padding()
        shared = "SELECT MIN(line), MAX(line) FROM ids GROUP BY id HAVING COUNT(*) > 1 ORDER BY 1 LIMIT 1"
        for first, last in self._index.execute(shared):
            logger.warning(
                "Ids repeat, as on lines %d and %d. Tell their records apart by `line`.", first, last
            )

    def prune(self, output: OutputFile) -> None:
        """Keep only what `take_over` noted, since failed lines run again and must not appear twice."""
        if self._needs_copy and self.done:
            output.replace(row.rstrip() + b"\n" for row in output.rows() if records.is_result(row))
        else:
            output.truncate(self._kept_bytes)

    def remaining(self) -> Iterator[Line]:
        return (self._check(self._parser.parse(row)) for row in self._source.rows() if not self._is_done(row))

    def _note_done(self, path: str, record: records.Stored) -> None:
        try:
            self._index.execute("INSERT INTO done VALUES (?, ?)", (record.line, record.input_hash))
        except sqlite3.IntegrityError:
            raise UsageError(f"cannot resume {path}: it has two results for line {record.line}") from None
        self.done += 1

    def _is_done(self, line: Row) -> bool:
        found = self._index.execute("SELECT hash FROM done WHERE line = ?", (line.number,)).fetchone()
        if found and found[0] != input_hash(self._source.format, line):
            raise self._changed(line.number)
        return found is not None

    def _check_none_gone(self) -> None:
        """Check that every result still has its line. Both ascend, so one pass compares them."""
        present = (line.number for line in self._source.rows())
        for (number,) in self._index.execute("SELECT line FROM done ORDER BY line"):
            if number not in present:
                raise self._changed(number)

    def _changed(self, number: int) -> UsageError:
        return UsageError(
            f"cannot resume: line {number} of {self._source.name} has changed or moved since its result was "
            "written. Restore the input, or choose another output"
        )
