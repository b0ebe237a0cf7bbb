"""Text features, compared with plain Python references."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import podium
from podium.effort import Effort
from podium.expressions import Evaluator
from podium.features import encode_features
from podium.inner_folds import InnerFolds
from podium.task import load_task
from podium_table.domain import TableDomain
from podium_text.features import fitting, similarities, topics
from podium_text.features.nearest_texts import NearestTexts
from podium_text.features.pair_graph import PairGraph
from podium_text.text_columns import TextColumns
from podium_text.tokenization.batch import TextBatch
from podium_text.tokenization.document_frequency import Corpus, DocumentFrequencies
from podium_text.tokenization.term_arrays import normalize_vectors
from podium_text.tokenization.words import analyze_word, split_words

PAIR = TextColumns(("a", "b"))
texts = st.lists(st.sampled_from(["cat", "cats", "dog", "the", "why", "not", "7", "猫", "ran"]), max_size=7)
text_pairs = st.lists(st.tuples(texts.map(" ".join), texts.map(" ".join)), min_size=1, max_size=6)


def tokenize_pairs(pairs):
    return TextBatch(*zip(*pairs, strict=True))


def build_examples(task):
    return TableDomain().examples(load_task(task), Effort())


def build_feature_table(proposal, examples):
    evaluate = Evaluator(proposal.columns)
    rows = np.arange(len(examples))
    plain = [feature for feature in proposal.features if not feature.tags]
    return pd.DataFrame({f.name: evaluate(f.fit(examples, rows, evaluate).expr) for f in plain})


def test_tokenizer_splits_stems_and_drops_stop_words():
    assert split_words("Why don't the U.S. cats eat 1,000 ＣＡＮＳ? C++ 猫不睡 हिन्दी") == [  # noqa: RUF001
        *("why", "do", "not", "the", "us", "cats", "eat", "1000", "cans", "c++", "猫", "不", "睡", "हिन्दी")
    ]
    assert TextBatch(["The three cats were running", "NA"]).content == ["3 cat run", ""]


@pytest.mark.slow
@given(text_pairs)
def test_jaccard_matches_set_reference(pairs):
    def build_ngrams(items, length):
        return {tuple(items[index : index + length]) for index in range(len(items) - length + 1)}

    views = {
        "words": lambda text: {analyze_word(word).stem for word in text.split()},
        "word_2grams": lambda text: build_ngrams([analyze_word(word).stem for word in text.split()], 2),
        "char_3grams": lambda text: build_ngrams(f" {text} ", 3),
        "char_8grams": lambda text: build_ngrams(f" {text} ", 8),
    }
    features = similarities.compute_overlap_features(tokenize_pairs(pairs))
    for view, terms in views.items():
        expected = [len(terms(a) & terms(b)) / max(len(terms(a) | terms(b)), 1) for a, b in pairs]
        assert features[f"{view}_jaccard"] == pytest.approx(expected)


@pytest.mark.slow
@given(text_pairs)
def test_tfidf_cosine_matches_leave_one_out_reference(pairs):
    batch = tokenize_pairs(pairs)
    bags = [[Counter(analyze_word(w).stem for w in t.split()) for t in p] for p in pairs]

    def compute_tfidf(bag, row):
        others = [a | b for a, b in bags[:row] + bags[row + 1 :]]
        idf = {w: math.log((len(others) + 1) / (sum(w in o for o in others) + 1)) + 0.1 for w in bag}
        weights = {word: (1 + math.log(count)) * idf[word] for word, count in bag.items()}
        return Counter({word: weight / math.hypot(*weights.values()) for word, weight in weights.items()})

    expected = [
        sum(x * compute_tfidf(b, index)[w] for w, x in compute_tfidf(a, index).items())
        for index, (a, b) in enumerate(bags)
    ]
    corpus = Corpus(
        {view: DocumentFrequencies.from_texts(batch, view) for view in similarities.TFIDF_VIEWS},
        leave_one_out=True,
    )
    assert similarities.compute_tfidf_features(batch, corpus)["words_cosine"] == pytest.approx(expected)


def test_remainder_excludes_common_subsequence():
    first = "Which is the best marketing school in Pune?"
    features = similarities.compute_subsequence_features(
        tokenize_pairs([(first, "Which is the very best marketing school in Goa?")])
    )
    assert features["subsequence_length"] == 7
    assert features["subsequence_longest_run"] == 4
    assert (features["remainder_words_min"], features["remainder_words_max"]) == (1, 2)
    assert features["remainder_ratio"] == pytest.approx(100 * 2 / len("pune" + "very goa"))


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=12), st.booleans())
def test_pair_graph_counts_only_visible_inner_folds(rows, is_time_ordered):
    def count_neighbors(a, b, seen):
        neighbors = [
            {q for x, y in seen for p, q in ((x, y), (y, x)) if p == text and p and q} for text in (a, b)
        ]
        occurrences = [sum(pair.count(text) for pair in seen) if text else 0 for text in (a, b)]
        return min(occurrences), max(occurrences), len(neighbors[0] & neighbors[1])

    def select_counts(features):
        names = ("occurrences_min", "occurrences_max", "shared_neighbours")
        return list(zip(*map(features.get, names), strict=True))

    table = np.array(rows)
    graph = PairGraph(table[:, :2])
    own = [
        count_neighbors(a, b, [r[:2] for r in rows if (r[2] < t if is_time_ordered else r[2] != t)])
        for a, b, t in rows
    ]
    assert select_counts(graph.compute_training_features(InnerFolds(table[:, 2], is_time_ordered))) == own
    assert select_counts(graph.compute_features(table[:, :2])) == [
        count_neighbors(a, b, [r[:2] for r in rows]) for a, b, _ in rows
    ]


@pytest.mark.slow
def test_lda_recovers_planted_topics_and_matches_scikit_learn_inference():
    from sklearn.decomposition import LatentDirichletAllocation

    planted = np.arange(200) % 4
    counts = csr_array(
        np.random.default_rng(0).poisson(np.arange(40) // 10 == planted[:, None]).astype(float)
    )
    predicted_topics = topics.infer_topics(counts, topics.fit_lda(counts, 0)).argmax(axis=1)
    assert pd.crosstab(predicted_topics, planted).max(axis=1).sum() >= 195
    reference = LatentDirichletAllocation(topics.LDA_TOPIC_COUNT, max_iter=3, random_state=0).fit(counts)
    reference.set_params(max_doc_update_iter=topics.LDA_INFERENCE_STEPS, mean_change_tol=0)
    actual = topics.infer_topics(counts, reference.exp_dirichlet_component_.T)
    np.testing.assert_allclose(actual, reference.transform(counts), atol=1e-5)


@pytest.mark.slow
def test_words_with_same_context_have_similar_embeddings():
    contexts = {
        "cat": "purr fur paw",
        "kitten": "purr fur paw",
        "truck": "wheel road fuel",
        "van": "wheel road fuel",
    }
    batch = TextBatch([f"{word} {other_examples}" for word, other_examples in contexts.items()] * 5)
    corpus = Corpus({"content": DocumentFrequencies.from_texts(batch, "content")})
    fitted = topics.TopicModels.fit(batch, corpus, 0, with_word_vectors=True)
    embeddings = fitted.transform(TextBatch(["cat", "kitten", "truck"]), corpus)
    for cat, kitten, truck in (embeddings["word_vectors"], normalize_vectors(embeddings["lsi"][:, :2])):
        assert cat @ kitten > cat @ truck + 0.5


@pytest.mark.slow
def test_training_row_features_equal_held_out_features(make_pair_task, make_pairs):
    train = make_pairs(60)
    train.loc[:3, "a"] = "Where does the rare zebra sleep?"
    train.loc[0, "b"] = "Where do rare zebras nap?"
    all_examples = build_examples(make_pair_task(train))
    other_examples = build_examples(make_pair_task(train[1:]))
    as_training = build_feature_table(fitting.fit_text_features(PAIR, all_examples, 0), all_examples).iloc[0]
    others = fitting.fit_text_features(PAIR, other_examples, 0)
    prepared = others.steps[0].prepare({name: all_examples.columns[name][:1] for name in "ab"})
    as_test = build_feature_table(replace(others, columns=prepared), other_examples).iloc[0]
    count_features = as_test.filter(
        regex="rarity|covered|words_cosine|occurr|spelling|lookalikes_(very_)?near_"
    ).index
    assert len(count_features) > 25
    assert as_training[count_features].to_dict() == pytest.approx(as_test[count_features].to_dict())
    assert as_training["occurrences_max(a, b)"] == 3


@pytest.mark.parametrize(("key", "expected"), [("group", [0] * 40), ("time", [0, 0, 2, 2] * 10)])
def test_occurrence_counts_exclude_own_group_and_later_rows(make_pair_task, make_pairs, key, expected):
    train = make_pairs(40).assign(a=[chr(0x5E00 + index // 4) for index in range(40)])
    train["key"] = np.arange(40) // (4 if key == "group" else 2)
    examples = build_examples(make_pair_task(train, **{key: "key"}))
    columns = fitting.fit_text_features(PAIR, examples, 0).columns
    assert columns["structure(a, b)"][:, 1].tolist() == expected


def test_nearest_texts_match_rewordings_in_visible_inner_folds():
    batch = tokenize_pairs(
        [("red fox", "red fox"), ("the foxes are red", "blue whale"), ("a red fox", "grey owl")]
    )
    rows = np.arange(3)
    corpus = Corpus({"content": DocumentFrequencies.from_texts(batch, "content")}, leave_one_out=True)
    index = NearestTexts.fit(batch, rows, corpus)

    def count_near_texts(training_rows):
        return index.compute_features(batch, corpus, training_rows)["lookalikes_very_near_max"].tolist()

    assert count_near_texts(None) == [4, 4, 4]
    assert count_near_texts((rows, InnerFolds(rows, is_time_ordered=False))) == [2, 3, 3]
    assert count_near_texts((rows, InnerFolds(rows, is_time_ordered=True))) == [0, 2, 3]
    assert count_near_texts((rows, InnerFolds(np.array([0, 0, 1]), is_time_ordered=False))) == [1, 1, 3]


@pytest.mark.slow
def test_features_are_invariant_to_pair_order_and_batching(make_pair_task, make_pairs, monkeypatch):
    train = make_pairs(80)
    examples = build_examples(make_pair_task(train))
    whole = build_feature_table(fitting.fit_text_features(PAIR, examples, 0), examples)
    monkeypatch.setattr(fitting, "BATCH_CHARACTERS", 2000)
    proposal = fitting.fit_text_features(PAIR, examples, 0)
    unsampled = whole.filter(regex="jaccard|rarity|ratio|covered").columns
    pd.testing.assert_frame_equal(build_feature_table(proposal, examples)[unsampled], whole[unsampled])
    a = examples.columns["a"]
    b = examples.columns["b"]
    step = proposal.steps[0]
    forward, back = (step.compute_features(TextBatch(x, y)) for x, y in ((a, b), (b, a)))
    for name in forward.keys() - similarities.compute_directional_features(TextBatch(a, b)).keys():
        np.testing.assert_allclose(forward[name], back[name], atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_texts_without_words_give_finite_features(make_pair_task):
    train = pd.DataFrame({"id": range(30), "a": ["?", "!!", ""] * 10, "b": "", "same": [0, 1] * 15})
    table = podium.select_features(
        make_pair_task(train, test=train[:2].drop(columns="same"), operators=["text"])
    )
    assert table["characters_max(a, b)"][:3].tolist() == [1, 2, 0]
    assert np.isfinite(table.filter(like="(a, b)")).all(axis=None)


def encode_learners(train, make_pair_task):
    examples = build_examples(make_pair_task(train))
    proposal = fitting.fit_text_features(PAIR, examples, 0)
    fitted = [feature for feature in proposal.features if feature.tags]
    rows = np.arange(len(train))
    _, own, held_out = encode_features(
        fitted, replace(examples, columns=proposal.columns), rows[:-60], rows[-60:]
    )
    return (pd.DataFrame(matrix, columns=[feature.name for feature in fitted]) for matrix in (own, held_out))


@pytest.mark.slow
def test_target_encodings_use_other_rows_labels_but_not_own(make_pair_task, make_pairs):
    question_ids = np.arange(240) % 30
    train = make_pairs(240).assign(
        a=make_pairs(30, seed=2)["a"][question_ids].to_numpy(), same=question_ids % 2
    )
    own, held_out = encode_learners(train, make_pair_task)
    for name in ("term_score", "unshared_term_score", "text_target_mean", "lookalike_target_mean"):
        assert np.corrcoef(held_out[f"{name}(a, b)"], train["same"][-60:])[0, 1] > 0.5, name
    train.loc[0, "same"] = 1
    changed_values, _ = encode_learners(train, make_pair_task)
    assert changed_values.iloc[0].tolist() == own.iloc[0].tolist()
    assert changed_values.iloc[30:].ne(own.iloc[30:]).any(axis=None)
