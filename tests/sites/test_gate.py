"""Every kind of answer goes through a site's gate, on random rows of every task."""

import dataclasses
import json
from typing import Annotated

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain import answers
from fedtrain.answers import Counts, Figures, Form, Sums, Undeclared, Values
from fedtrain.backends.federated.remote import questions
from fedtrain.backends.newton import questions as newton
from fedtrain.backends.newton.design import Design
from fedtrain.federation import (
    catalog,
    client_results,
    comparison,
    description,
    evaluation,
    statistics,
)
from fedtrain.federation.base import Begin, End, Instruction, NoAnswer, Question, Sendable
from fedtrain.federation.client import Client
from fedtrain.federation.column_types import ColumnTypes
from fedtrain.federation.description import Described
from fedtrain.federation.groups import CountGroups, Groups, NameGroups
from fedtrain.federation.histograms import CountValues, Variable
from fedtrain.federation.levels import NameLevels
from fedtrain.federation.life_tables import CountEvents
from fedtrain.federation.local import LocalFederation
from fedtrain.federation.part_sizes import PartSizes
from fedtrain.federation.participants import CountFlow
from fedtrain.federation.private import measures, names, public
from fedtrain.federation.private.noisy_question import AskSpending, NoisyQuestion
from fedtrain.federation.trained_weights import TrainedWeights
from fedtrain.sites import wire
from fedtrain.sites.flower.masking import SiteMasking
from fedtrain.sites.messages import Reply
from fedtrain.sites.site import rows
from fedtrain.sites.site.folder import AuditLine, SiteFolder
from fedtrain.sites.site.gate import Answer, DisclosureRules, Gate
from fedtrain.tasks.moments import Moments

LABELS = {"two": 2, "three": 3, "amount": 1, "left,right": 2, "months,died": 1}
SURVIVAL = "months,died"


def released(answer, min_count=5, masks=None):
    """Returns the payloads that the gate has sent. Each must have its line in the audit log."""
    folder, sent = SiteFolder("site"), []
    with folder.claimed():
        before = len(folder.audit.read_text().splitlines())
        gate = Gate(DisclosureRules(min_count), folder, sent.append)
        gate.masks = masks
        try:
            gate.release(AuditLine("study", "Question"), Reply(), answer)
        finally:
            assert len(folder.audit.read_text().splitlines()) == before + len(sent)
    return sent


def client_with_random_rows(rng, label, min_count):
    count = 150
    frame = pd.DataFrame(
        {
            "age": rng.normal(55, 9, count),
            "dose": np.where(np.arange(count) < rng.integers(2, 12), rng.random(count), np.nan),
            "code": rng.choice(4, count, p=[0.6, 0.35, 0.03, 0.02]),
            "ward": rng.choice(list("abcdef"), count, p=[0.5, 0.4, 0.04, 0.03, 0.02, 0.01]),
            "two": rng.random(count) < 0.3,
            "three": rng.choice(list("xyz"), count),
            "amount": rng.normal(1e6, 3, count),
            "left": rng.integers(2, size=count),
            "right": rng.integers(2, size=count),
            "months": rng.exponential(9, count).round(),
            "died": rng.integers(2, size=count),
        }
    )
    frame = frame[["age", "dose", "code", "ward", *label.split(",")]].assign(site="here")
    options = {"label": label, "client_column": "site", "engine": "compiled", "fast_paths": False}
    if label == SURVIVAL:
        exact = {"backend": "newton", "missing": "indicator"}
        options = {"label": "months", "event_column": "died", "client_column": "site", **exact}
    config = fedtrain.Config.from_options(data=frame, **options)
    pooled = LocalFederation.prepared(dataclasses.replace(config, group_by="code")).pooled
    client, files = Client(pooled.config, min_count), rows.Files.read(pooled.config, ())
    client.source, client.reading = files.source, files.reading(pooled.config)
    client.rows, client.schema, client.data, client.number = (
        pooled.rows, pooled.schema, pooled.data, 0
    )  # fmt: skip
    return client


def every_question(rng, client):
    task, columns = client.schema.task, tuple(client.rows.examples.formats)
    shapes = [(client.schema.input_shape[0], task.num_outputs), (task.num_outputs,)]
    weights = tuple(rng.normal(size=shape).astype(np.float32) for shape in shapes)
    model, scores = questions.SharedWeights(1, weights, (0,)), task.empty_sums().ranking
    bins = (np.append(0, np.sort(rng.random(9))),) * scores.columns if scores else ()
    size, numeric = sum(map(np.size, weights)), ("age", "dose", "code")
    rules = questions.UpdateRules(size, size, 0.0, None, 1.0, False)
    values = {name: tuple("abcdef") * (name == "ward") for name in columns}
    classes = tuple(map(str, task.classes)) * (task.label_kind == "class")
    width = 0 if classes else task.num_outputs
    return [
        ColumnTypes(),
        PartSizes(),
        statistics.CommonValues(columns),
        statistics.ColumnSums(values, {"columns": numeric}, classes, width),
        comparison.NumericCodes(numeric),
        comparison.TypicalSizes(numeric),
        comparison.CompareSizes(numeric, np.full(3, 900), np.full(3, 9000.0)),
        questions.BuildModel(weights, None),
        questions.TrainRound(1, 0.01, 0.0, weights, (), (), (0,), ((0,),), rules),
        *[evaluation.CountScores(model, "test", (), bins)] * bool(scores),
        evaluation.Evaluate(model, "test", (), bins, True),
        *[evaluation.Recalibrate(model, "test", (), rng.normal(size=3))] * bool(scores),
        evaluation.MeanLoss(model, "train", ()),
        client_results.OwnResults(model, "test", ()),
    ]  # fmt: skip


def questions_of_studies(rng, client):
    """These need a client whose label is a time to an event, and whose rows have groups."""
    groups, schema = Groups(("0", "1"), keeps_rest=False), client.schema
    columns = (
        Described("age", True),
        Described("dose", True),
        Described("ward", False, ("a", "b")),
    )
    variables = (
        Variable(55, 9, column="age", group=1),
        Variable(9, 5, "label"),
        Variable(0, 9, "events"),
    )
    edges, spans = (
        np.sort(rng.uniform(0, 70, (3, 8))),
        (np.arange(0.0, 30, 3), np.arange(3.0, 31, 3)),
    )
    design = Design.of(client.config, schema, ())
    at = (design, rng.normal(0, 0.1, len(design.terms(schema))))
    weights = (np.ones((*schema.input_shape, 1), np.float32), np.zeros(1, np.float32))
    model = TrainedWeights(1, weights)
    return [
        Begin(),
        End(),
        NameGroups("train"),
        CountGroups("train", groups),
        CountFlow(groups),
        NameLevels(("ward",)),
        CountValues(variables, tuple(edges), groups),
        CountEvents(*spans, groups),
        description.CountSlots(columns, groups),
        description.AddUpColumns((("age", None), ("dose", 0), ("dose", 1)), groups),
        description.DescribeOwnRows(columns, groups),
        newton.Differentiate(*at),
        newton.HeldOutLoss(*at, share="held_out"),
        newton.MultiplyScores(*at),
        newton.AddUpRisks(*at, 0.0, *spans),
        evaluation.Evaluate(model, "test", (), (), True, groups=groups, group=0),
        client_results.OwnResults(model, "test", ()),
    ]


def client_and_questions(rng, label, min_count):
    client = client_with_random_rows(rng, label, min_count)
    return client, (questions_of_studies if label == SURVIVAL else every_question)(rng, client)


def numbers_in(value):
    parts = value if isinstance(value, tuple) else [value]
    return [np.asarray(p.to_sums() if isinstance(p, answers.Summable) else p, float) for p in parts]


def check_content(field, sent, fields, k):
    if isinstance(field.rule, Values):
        common = {name: sorted(v for v in own if own[v] >= k) for name, own in field.value.items()}
        assert sent == common
    elif isinstance(field.rule, Figures):
        for name, value in field.value.items():
            if value is None or fields[field.over].value[name] < k:
                assert sent[name] is None
            elif field.rule.is_exact:
                assert sent[name] == value
            elif isinstance(value, int):
                assert sent[name] % k == 0 and abs(sent[name] - value) <= k / 2
            else:
                assert sent[name] == float(f"{sent[name]:.2g}") == pytest.approx(value, rel=0.05)
    else:
        assert isinstance(field.rule, Form)


def check_sums(field, sent, totals, fields, k):
    """Without masks, a measured sum also needs k of the site's own subjects."""
    for place, (own, got) in enumerate(zip(numbers_in(field.value), numbers_in(sent), strict=True)):
        if isinstance(field.rule, Counts):
            np.testing.assert_array_equal(got, own)
            continue
        first = field.value[place] if isinstance(field.value, tuple) else field.value
        is_measured = isinstance(first, answers.Summable) or np.asarray(first).dtype.kind == "f"
        is_kept = (totals[field.over] >= k) & ((fields[field.over].value >= k) | (not is_measured))
        is_kept = is_kept[place] if isinstance(field.value, tuple) else is_kept
        np.testing.assert_allclose(got[is_kept], own[is_kept], rtol=1e-12)
        assert not got[~is_kept].any()


@pytest.mark.parametrize("seed, label", list(enumerate(LABELS)))
def test_every_kind_of_answer_leaves_as_its_declarations_say(seed, label):
    rng = np.random.default_rng(seed)
    client, all_asked = client_and_questions(rng, label, k := int(rng.integers(3, 8)))
    for asked in all_asked:
        question, _ = wire.unpack_question(*wire.pack_question(asked, []))
        own, empty = question.answer(client), question.empty(client)
        fields = {field.path: field for field in answers.fields(own)}
        counts = wire.sums_of(own, counts_only=True)
        totals = {f.path: f.value + rng.integers(3, size=np.shape(f.value)) for f in counts}
        [payload] = released(Answer(own, empty, totals=list(totals.values())), k)

        content, like = json.loads(payload.text)["content"], wire.sums_of(empty)
        sums = wire.Vector.of(like, like).from_bytes(payload.values).fields(like)
        for field in fields.values():
            if field.name in content:
                check_content(field, content.pop(field.name), fields, k)
            elif field.path in sums:
                check_sums(field, sums[field.path], totals, fields, k)
            else:
                assert isinstance(field.rule, answers.Stays)
        assert not content

        if like:  # Under masks, no sum leaves outside the protocol.
            with pytest.raises(fedtrain.UserError, match="sums without masks"):
                released(Answer(own, empty, totals=list(totals.values())), k, SiteMasking(3))


def private_questions(*weights):
    size, age = sum(map(np.size, weights)), measures.Variable("column", "age")
    rules = questions.UpdateRules(size, size, 0.0, None, 1.0, False)
    asked = (measures.ClippedMoments(age, 0, 99), measures.Bins(age, np.array([50.0])))
    return [
        public.AskKinds(),
        public.AskSizes(),
        names.NameFrequentValues((measures.Variable("column", "ward"),), (0.5,)),
        measures.AddUpWithNoise("means", asked, (0.2, 0.3), Groups(), None),
        questions.TrainPrivately(
            questions.TrainRound(1, 0.01, 0.0, weights, (), (), (0,), ((0,),), rules)
        ),
        AskSpending(),
    ]


def test_under_privacy_per_row_only_public_facts_and_counted_noise_leave():
    rng, gate = np.random.default_rng(0), Gate(DisclosureRules(5), SiteFolder("site"), print)
    gate.protects_rows = True
    for label in ("two", SURVIVAL):
        client, exact = client_and_questions(rng, label, 5)
        for question in (each for each in exact if not isinstance(each, Instruction)):
            with pytest.raises(fedtrain.UserError, match="epsilon would not cover"):
                gate.check_noise(question.empty(client))
    for asked in private_questions(np.zeros((3, 2), np.float32)):
        question, _ = wire.unpack_question(*wire.pack_question(asked, []))
        gate.check_noise(empty := question.empty(client))
        if isinstance(question, NoisyQuestion):
            with pytest.raises(fedtrain.UserError, match="epsilon would not cover"):
                released(Answer(empty, empty))  # It has no receipt from the ledger.


def test_those_are_all_the_kinds_that_there_are():
    catalog.load()
    kinds = {
        kind
        for kind in Sendable.by_name.values()
        if issubclass(kind, Question) and dataclasses.is_dataclass(kind)
        if kind.__module__.startswith("fedtrain.")
    }
    rng = np.random.default_rng(0)
    tried = {type(q) for label in ("two", SURVIVAL) for q in client_and_questions(rng, label, 5)[1]}
    tried |= set(map(type, private_questions(np.zeros((1, 1)))))
    # Their answer is that of BuildModel.
    assert kinds - tried == {questions.ExportModel, newton.ExportFit}


def test_a_hessian_needs_three_rows_for_each_term_unless_the_masked_total_has_them():
    client, asked = client_and_questions(np.random.default_rng(0), SURVIVAL, 5)
    own = next(q for q in asked if isinstance(q, newton.Differentiate)).answer(client)
    rules, needed = DisclosureRules(5), 3 * len(own.gradient)
    few, totals = dataclasses.replace(own, rows=np.array(needed - 1)), [np.array(500)] * 2
    assert rules.sums(few, totals, is_masked=True) and rules.sums(own, totals, is_masked=False)
    for pooled, is_masked in ((totals, False), ([few.rows] * 2, True)):
        with pytest.raises(fedtrain.UserError, match=f"needs {needed} rows"):
            rules.sums(few, pooled, is_masked)


@dataclasses.dataclass(frozen=True)
class DeclaresNothing:
    oldest: float


@dataclasses.dataclass(frozen=True)
class RunsOverNothing:
    years: Annotated[float, Sums()]


@dataclasses.dataclass(frozen=True)
class RunsOverNoCount:
    years: Annotated[float, Sums(over="years")]


@pytest.mark.parametrize(
    "own",
    [DeclaresNothing(97.0), RunsOverNothing(97.0), RunsOverNoCount(97.0), {"oldest": 97}],
    ids=str,
)
def test_an_answer_that_declares_nothing_is_refused(own):
    with pytest.raises(Undeclared):
        released(Answer(own, own))


def test_single_scores_and_sums_of_too_few_rows_are_refused():
    rng = np.random.default_rng(0)
    client = client_with_random_rows(rng, "two", 5)
    asked = {type(question): question for question in every_question(rng, client)}
    asked[questions.BuildModel].answer(client)
    exact = dataclasses.replace(asked[evaluation.Evaluate], bins=None).answer(client)
    with pytest.raises(Undeclared, match="Scores"):
        released(Answer(exact, exact))
    update = asked[questions.TrainRound].answer(client)
    with pytest.raises(NoAnswer, match="too_few_rows"):
        released(Answer(update, update), min_count=1000)


@dataclasses.dataclass(frozen=True)
class Spread:
    subjects: Annotated[np.ndarray, Counts()]
    moments: Annotated[Moments, Sums(over="subjects")]
    others: Annotated[np.ndarray, Sums(over="subjects")]


@pytest.mark.parametrize(
    "mean, deviation", [(1.7e9, 1e-3), (-3e37, 1e36), (1e-20, 1e-21), (0.1, 0)]
)
def test_sums_lose_no_digit_on_their_way(mean, deviation):
    parts = np.split(np.random.default_rng(0).normal(mean, deviation, 90), [3, 40])
    each = [Spread(np.array(len(p)), Moments.of(p), np.array([p[0], np.inf])) for p in parts]
    like = wire.sums_of(each[0])
    digits = sum(wire.Vector.of(wire.sums_of(own), like).digits.astype(np.uint64) for own in each)
    total = answers.replaced(each[0], wire.Vector(digits, np.zeros(0)).fields(like))
    whole = np.concatenate(parts)
    assert total.subjects == 90 and total.moments.mean == pytest.approx(
        whole.mean(), rel=1e-15, abs=0
    )
    spread = pytest.approx((whole - whole[0]).var(), rel=1e-4, abs=0)
    assert total.moments.variance == spread and np.isnan(total.others[1])
    assert total.others[0] == pytest.approx(sum(p[0] for p in parts), rel=1e-15, abs=0)
