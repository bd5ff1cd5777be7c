"""From the labels in a table to a model's class numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..support.errors import PruningError, suggest
from .columns import by_plain_name, plain


def class_names(config: object) -> dict[str, int]:
    """The class numbers of a model, by name. A name that two classes share is left out."""
    id2label = getattr(config, "id2label", None) or {}
    names = {name: number for number, name in id2label.items()} | dict(getattr(config, "label2id", None) or {})
    uses = Counter(id2label.values())
    return {str(name): int(number) for name, number in names.items() if uses[name] < 2}


def declared_names(table: object, column: str) -> list[str]:
    """What the numbers in a column of `ClassLabel`s, or of lists of them, stand for. Other columns declare nothing."""
    features = getattr(table, "features", None) or {}
    feature = features.get(by_plain_name(features).get(plain(column)))
    return getattr(getattr(feature, "feature", feature), "names", [])


def class_numbers(
    labels: Sequence[object], names: Mapping[str, int], declared: Sequence[str] = (), item: str = "example"
) -> list[int]:
    """Labels are the model's `names`, in any letter case, or else numbers. A column is judged as a whole."""
    for label in labels:
        if not isinstance(label, str | int | float | None):
            raise PruningError(f"Each example needs one class as its label, not {label!r:.80}.")
    spellings = by_plain_name(names)

    def named(label: object) -> int | None:
        spelling = str(label) if str(label) in names else spellings.get(plain(label))
        return None if spelling is None else names[spelling]

    numbers = {label: _number(label) for label in labels}
    if declared and all(number is not None and number < len(declared) for number in numbers.values()):
        by_name = {label: named(declared[number or 0]) for label, number in numbers.items()}
        if None in by_name.values() and any(by_name[label] not in (None, numbers[label]) for label in numbers):
            raise PruningError(
                f"The data's classes {list(declared)!s:.200} are in another order than the model's "
                f"{list(names)!s:.200}, and only some of the names match. Rename them to the model's."
            )
    else:
        by_name = {label: named(number) if named(label) is None else named(label) for label, number in numbers.items()}
        # With classes called "1", "2" and "3", the numbers 1 and 2 may mean the first two or the last two.
        may_be_numbers = all(type(label) in (int, float) and label in names.values() for label in numbers)
        if may_be_numbers and None not in by_name.values() and by_name != numbers:
            raise PruningError(
                f"The labels {list(numbers)!s:.80} may be class numbers, or the model's names {list(names)!s:.200}. "
                "Give the names, as text."
            )
    classes = []
    all_named = None not in by_name.values()
    for row, label in enumerate(labels, 1):
        number = by_name[label] if all_named or numbers[label] is None else numbers[label]
        if number is None:
            others = f" or one of {list(names)!s:.200}" if names else ", 0 or more"
            raise PruningError(
                f"The label {label!r:.80} of {item} {row} is not a class number{others}.{suggest(label, names)}"
            )
        classes.append(number)
    return classes


def _number(label: object) -> int | None:
    try:
        number = float({"false": "0", "true": "1"}.get(plain(label), str(label)))
    except ValueError:
        return None
    return int(number) if 0 <= number < 2**31 and number.is_integer() else None
