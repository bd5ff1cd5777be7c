"""The prose and tables of a model card."""

import dataclasses
import json
from collections.abc import Iterator, Mapping

from transformers import PreTrainedModel

from ..checkpoint.fingerprints import matches
from ..config import METHODS
from ..config.amounts import AMOUNTS
from ..data.processors import needs_media
from ..evaluation.costs import sizes
from ..evaluation.results import AGREEMENT, Results
from ..layouts.stored import stored_shapes
from ..record.history import JsonObject, Record, new_record
from ..report import PruningReport, pruning_report
from ..support.tables import format_bytes, format_flops, markdown_table, markdown_text
from .loading_snippet import loading_section

_RUNTIME = "Compact experts run on hf_prune's own kernels, so a change in speed is not all pruning's."
_ALWAYS_SHOWN = {"method", "sparsity", "structure", "layout", "scope", "seed"}


def card_text(
    model: PreTrainedModel,
    name: str,
    results: Results | None,
    licence: str | None,
    captions: Mapping[str, str],
    processor: str | None,
) -> str:
    """`captions` are the plots' by file name, and `processor` is what `reader_of` gives for the saved files."""
    record, report = new_record(model), pruning_report(model)
    plots = [f"![{caption}]({file})" for file, caption in captions.items()]
    measured = results or Results(metrics=[], costs=sizes(report), model="")
    parts = [
        _summary(model, record, report, licence),
        "\n".join(f"> - {line}" for line in _warnings(model, measured)),
        "## Quality",
        *_quality(measured),
        "## Size and speed",
        markdown_table(*_with_flops(measured, report).cost_table()),
        markdown_text(measured.timing) if measured.timing else "Speed and peak memory were not measured.",
        _RUNTIME if measured.timing and getattr(stored_shapes(model), "experts", None) else "",
        "## How it was pruned",
        *_steps(record),
        *map(markdown_text, report.notes),
        *(["## Plots", *plots] if plots else []),
        "## Loading",
        loading_section(model, name, processor),
    ]
    return "\n\n".join(filter(None, parts))


def _with_flops(results: Results, report: PruningReport) -> Results:
    """The record counts FLOPs from the original model, so they join only a table that does too."""
    if not report.flops_before or results.earlier_steps or results.costs["parameters"][0] != report.parameters_before:
        return results
    return dataclasses.replace(
        results, costs={**results.costs, "flops": (report.flops_before, report.flops_after or 0)}
    )


def _summary(model: PreTrainedModel, record: Record, report: PruningReport, licence: str | None) -> str:
    base = record.base_model
    origin, terms = f"a model of the class `{type(model).__name__}`", "No licence is stated."
    if base:
        origin = f"[{markdown_text(base)}](https://huggingface.co/{base})"
        terms = "Its licence was not found: check it before use."
    if licence:
        terms = f"Its licence is {markdown_text(licence)}."
    requested, flops = markdown_text(report.request[0].upper() + report.request[1:]), ""
    if report.flops_before and report.flops_after is not None:
        flops = f"FLOPs per sample go from {format_flops(report.flops_before)} to {format_flops(report.flops_after)}. "
    tokens = ""
    if report.tokens_before:
        tokens = (
            f"Its vocabulary keeps {report.tokens_after:,} of {report.tokens_before:,} tokens, so it works only with "
            "its own tokenizer, and text unlike the calibration's does worse. "
        )
    packing = ""
    if record.quantization:
        precision = markdown_text(record.quantization["precision"])
        packing = f"It is also quantized to {precision}, and its size and scores are of both. "
    return (
        f"This is {origin}, pruned with hf_prune by the method {markdown_text(report.method)}. {requested} was "
        f"requested. {report.sparsity:.1%} of the targets is gone, which is {report.model_sparsity:.1%} of the whole "
        f"model, and it takes {format_bytes(report.bytes_after)} in place of {format_bytes(report.bytes_before)}. "
        f"{packing}{tokens}{flops}{terms}"
    )


def _warnings(model: PreTrainedModel, results: Results) -> Iterator[str]:
    """Every score that fell, the worst first. Then what was not measured."""
    metrics = results.metrics
    scores = [metric for metric in metrics if metric.kind not in ("text", AGREEMENT)]
    origin = new_record(model).base_fingerprint
    if results.caveat:
        yield f"**{results.caveat}**"
    elif origin and results.baseline_model and not matches(origin, results.baseline_model):
        yield '**The "unpruned" figures are of another model than the one that was pruned.**'
    for metric in sorted(scores, key=lambda m: -m.harm / abs(m.before or 1)):
        dataset, name, before, after, change, interval, _ = map(markdown_text, metric.row())
        line = f"{dataset} ({name}) goes from {before} to {after}: {change}"
        if metric.is_worse:
            yield f"**{line}**, with a 95% interval of {interval}."
        elif metric.harm > 0 and (metric in results.headline_metrics() or metric.harm > 0.01):
            yield f"{line}. The 95% interval, {interval}, does not rule out chance, nor a larger loss."
    for dataset in dict.fromkeys(metric.dataset for metric in metrics if metric.kind == AGREEMENT):
        figures = [f"{m.name} {m.show(m.after)}" for m in metrics if (m.dataset, m.kind) == (dataset, AGREEMENT)]
        yield f"Agreement with the unpruned model on {markdown_text(dataset)}: **{', '.join(figures)}**."
    if kl := [metric for metric in metrics if metric.name == "kl"]:
        worst = max(kl, key=lambda metric: metric.after)
        ppl = next(m for m in metrics if (m.dataset, m.name) == (worst.dataset, "perplexity"))
        yield (
            f"Predictions move most on {markdown_text(worst.dataset)}: **KL {worst.after:.3f}** nats per token, and "
            f"perplexity {ppl.show(ppl.before)} to {ppl.show(ppl.after)}."
        )
    if not metrics:
        yield "**Its quality has not been measured** beside the unpruned model's. Pruning can do great harm."
    elif scores and not any(metric.harm > 0 for metric in scores):
        yield "No measured score fell."
    writes_answers = model.can_generate() and not needs_media(model)
    if metrics and writes_answers and not any(metric.kind == "generation" for metric in metrics):
        yield "**No generated answers were scored.** Arithmetic and code can collapse while other figures hardly move."


def _quality(results: Results) -> Iterator[str]:
    metrics = results.metrics
    if not metrics:
        yield "Not measured."
        return
    yield markdown_table(
        *results.quality_table(), bold=[m.is_worse and m.kind not in ("text", AGREEMENT) for m in metrics]
    )
    has_text = any(metric.kind == "text" for metric in metrics)
    kl = " KL is KL(unpruned ‖ pruned), and it and the loss are in nats per token." if has_text else ""
    agreement = f" {results.agreement_note}" if results.agreement_note else ""
    yield f"Each interval is that of the change, paired on the same examples.{kl}{agreement} Nothing else was measured."


def _steps(record: Record) -> Iterator[str]:
    data = {entry["step"]: entry for entry in record.calibration}
    for step, config in enumerate(record.configs):
        method = METHODS.get(config["method"])  # one from another package may not be imported
        defaults = {field.name: field.default for field in dataclasses.fields(method.config_class)} if method else {}
        unchanged = {key for key in defaults if config.get(key) == defaults[key]} - _ALWAYS_SHOWN
        unchanged |= {key for key in AMOUNTS if config.get(key) is None}
        if len(record.configs) > 1:
            yield f"Step {step + 1}:"
        yield _settings({key: value for key, value in config.items() if key not in unchanged})
        yield _calibration(data[step]) if step in data else "No calibration data is recorded for it."
        for healing in record.healing:
            if healing["step"] == step and healing["strength"]:
                names = ", ".join(domain["name"] for domain in healing["held_out"])
                yield f"Then it was healed on {markdown_text(names)}, with these settings:"
                yield _settings({key: value for key, value in healing["config"].items() if value is not None})


def _settings(values: Mapping[str, object]) -> str:
    rows = [(key, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for key, v in values.items()]
    return markdown_table(("setting", "value"), rows)


def _calibration(entry: JsonObject) -> str:
    sources, total = entry["sources"], sum(source["weight"] for source in entry["sources"])
    names = [
        source["name"]
        + (f" {source['split']}" if source["hub"] else "")
        + (f" ({source['weight'] / total:.0%})" if len(sources) > 1 else "")
        for source in sources
    ]
    tokens = f", {entry['tokens']:,} tokens in all," if entry["tokens"] else ""
    return f"It was calibrated on {entry['samples']:,} samples{tokens} from {markdown_text(', '.join(names))}."
