"""Chooses the source and target columns from a table's first rows. It asks wherever a guess could be wrong."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading import names
from t5_finetune.text.reading.sample import Sample
from t5_finetune.text.reading.table import (
    Column,
    cell_at,
)
from t5_finetune.text.scripts import is_unspaced, word_count
from t5_finetune.text.template import Template, only_template

_TITLE_FRACTION = 1 / 3  # of its content's length, at most
_PROSE_WORDS = 8
_KEYWORD_WORDS = 3


@dataclass(frozen=True)
class Columns:
    sources: list[Column]
    template: Template | None  # has a field for each of `sources`
    wrapper: Template | None  # a model's template, whose own column this table lacks
    targets: list[Column]  # empty when only sources are read
    kept: dict[str, Column]
    width: int  # of rows that are lists
    header: list[str] | None
    starts_after: int  # the number of the header's row, or 0
    optional: list[Column] = field(default_factory=list)  # keys that a record may lack
    unused: list[Column] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)

    def name(self, column: Column) -> Column:
        return self.header[column] if self.header and isinstance(column, int) else column


def _is_title_then_content(sample: Sample) -> bool:
    if sample.has_names or len(sample.in_use) != 2 or not sample.table.may_be_titles:
        return False
    rows = [[str(cell_at(cells, column) or "").strip() for column in sample.in_use] for cells in sample.rows]
    titles, contents = ([row[side] for row in rows if all(row)] for side in (0, 1))
    title, content = " ".join(titles), " ".join(contents)
    if not any(map(str.isalpha, title)) and len(set(titles)) > 2:  # ids
        return False
    if is_unspaced(title) != is_unspaced(content):  # Chinese has a third of the characters of its English translation
        return word_count(title) <= _TITLE_FRACTION / 2 * word_count(content)
    return sum(map(len, titles)) <= _TITLE_FRACTION * sum(map(len, contents))


def _question(sample: Sample, sources: list[Column], targets: list[Column]) -> UserError:
    name, free = sample.table.name, [column for column in sample.in_use if column not in (*sources, *targets)]
    if sources:
        ask = f"Which is the target? Give {sample.choices('--target-column', free)}."
    elif len(free) == 2 or targets:
        ask = f"Which is the source? Give {sample.choices('--source-column', free)}."
    else:
        ask = "Give --source-column and --target-column: a name, or a number from 0."
    if not sample.header_is_certain:
        ask += " If the first row is data, give --no-header too, and the columns' numbers from 0."
    return UserError(f"{name}: cannot tell which columns to read. {sample.listing()} {ask}")


def _known_layout(sample: Sample, taken: Sequence[Column]) -> Template | None:
    for layout in names.LAYOUTS:
        found = [sample.named({name}, taken) for name in layout.columns]
        if all(found):
            return Template(layout.template.format(*(f"{{{sample.label(columns[0])}}}" for columns in found)))
    return None


def _fitting_template(sample: Sample, saved: Mapping[str, str]) -> Template | None:
    """Of a model's templates, the one whose columns the table has. Numbers are those of a table without names."""

    def has(name: str) -> bool:
        return bool(sample.matches(name)) and not (name.isdecimal() and sample.has_names)

    fitting = {task: text for task, text in saved.items() if all(map(has, Template(text).fields))}
    return only_template(fitting)


def _check_nothing_is_dropped(sample: Sample, sources: list[Column], unused: list[Column]) -> None:
    """Ask about a column that is named as a part of the input, or holds about as much prose as the source."""
    source_length = sum(map(sample.mean_length, sources))
    dropped = []
    for column in unused:
        texts, meaning = sample.texts(column)[:50], sample.meaning(column).partition(".")[0]
        if not texts or meaning in names.TARGETS:
            continue
        is_prose = statistics.median(map(word_count, texts)) >= _PROSE_WORDS
        if meaning in names.PARTS_OF_THE_INPUT or (is_prose and 2 * sample.mean_length(column) >= source_length):
            dropped.append(column)
    if dropped:
        without = sample.choices("--source-column", sources) if len(sources) == 1 else sample.template_flag(sources)
        raise UserError(
            f"{sample.table.name}: {[sample.label(column) for column in dropped]} may be part of the input. Give "
            f"{sample.template_flag([*sources, *dropped])} to use it, or {without} to leave it out."
        )


def _lists_of_targets(sample: Sample, column: Column, options: Reading) -> list[str]:
    """Say what becomes of a target that is a list, or ask if its items look like keywords."""
    lists = [value for value in sample.values(column) if isinstance(value, list) and len(value) > 1]
    if not lists:
        return []
    if options.target_lists == "join":
        return ["a target that is a list is joined with commas"]
    meaning = sample.meaning(column)
    are_short = statistics.median(word_count(str(item)) for items in lists for item in items) <= _KEYWORD_WORDS
    may_be_keywords = meaning not in names.TARGETS or max(map(len, lists)) > 2
    if not options.target_lists and are_short and may_be_keywords and meaning not in names.ANSWERS:
        raise UserError(
            f'{sample.table.name}: "{sample.label(column)}" holds lists of short items, such as '
            f"{excerpt(str(lists[0]), 60)}. Give --target-lists join to learn to write them all, or "
            "--target-lists references to train on the first and score against each."
        )
    return ["a target that is a list holds references: the first is trained on, and all are scored against"]


def _complete(
    sample: Sample, sources: list[Column], targets: list[Column], needs_targets: bool, was_told: bool
) -> tuple[list[Column], list[Column]]:
    """Find by name what the user did not give. `was_told` is whether the user named either side."""
    if not sources:
        found = sample.pick("source", targets, bool(targets), "--source-column")
        sources = [] if found is None else [found]
    if not targets and needs_targets:
        found = sample.pick("target", sources, bool(sources), "--target-column")
        targets = [] if found is None else [found]
    if not sources and not targets and _is_title_then_content(sample):
        return sample.in_use[1:], sample.in_use[:1]
    # The column that is left over is taken only where its name is no evidence against it, as "id" would be.
    free = [column for column in sample.in_use if column not in (*sources, *targets)]
    if len(free) == 1 and (was_told or not sample.has_names or not needs_targets):
        sources, targets = (sources, targets or free) if sources else (free, targets)
    if needs_targets and len(sample.in_use) < 2:
        raise UserError(
            f"{sample.table.name} has one column, and pairs need two, divided by a tab, comma or semicolon."
        )
    if not sources or (needs_targets and not targets):
        raise _question(sample, sources, targets)
    return sources, targets


def find_columns(
    sample: Sample, options: Reading, needs_targets: bool, saved: Mapping[str, str], keep: Sequence[str]
) -> Columns:
    """`saved` holds a model's templates by task, which apply unless the user gives one."""
    decisions: list[str] = []
    targets = [sample.find(name) for name in options.target_column if needs_targets or sample.matches(name)]
    template = Template(options.source_template) if options.source_template is not None else None
    if not template and options.source_column is None and (template := _fitting_template(sample, saved)):
        decisions.append("with the template that the model is trained on")
    source_is_told = bool(template) or options.source_column is not None
    layout = None if source_is_told else _known_layout(sample, targets)
    wrapper = None
    if saved and not template:
        wrapper = only_template(saved)
        if wrapper and len(wrapper.fields) > 1:
            decisions.append(f"the model's template, {wrapper.text!r}, is not applied: these are not its columns")
            wrapper = None
    template = template or layout
    given = template.fields if template else [] if options.source_column is None else [options.source_column]
    sources = [sample.find(name) for name in given]
    if set(sources) & set(targets):
        raise UserError(f"{sample.table.name}: the source and the target name the same column.")
    sources, targets = _complete(sample, sources, targets, needs_targets, source_is_told or bool(options.target_column))
    if not sample.header_is_certain:
        raise UserError(
            f"{sample.table.name}: is {sample.table.unit} {sample.starts_after}, {sample.header}, a header or data? "
            "Give --header or --no-header."
        )
    kept = {name: sample.find(name) for name in keep}
    unused = [column for column in sample.in_use if column not in (*sources, *targets, *kept.values())]
    if not source_is_told:
        _check_nothing_is_dropped(sample, sources, unused)
    if not needs_targets:
        targets, unused = [], [*targets, *unused]
    for column in targets:
        decisions += _lists_of_targets(sample, column, options)
    optional = sources[1:] if template and sample.meaning(sources[0]) == "instruction" else []
    return Columns(
        sources,
        template,
        wrapper,
        targets,
        kept,
        sample.width,
        sample.header,
        sample.starts_after,
        optional,
        unused,
        list(dict.fromkeys(decisions)),
    )


def find_text_column(sample: Sample, given: str | None) -> Column:
    """The column of a corpus that holds its documents."""
    if given is not None:
        return sample.find(given)
    found = sample.pick("source", [], False, "--text-column")
    if found is None and len(sample.in_use) != 1:
        raise UserError(
            f"{sample.table.name}: cannot tell which column holds the text. {sample.listing()} "
            f"Give {sample.choices('--text-column', sample.in_use)}."
        )
    return sample.in_use[0] if found is None else found
