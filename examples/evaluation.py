"""An evaluation loop: a confusion matrix and ROC AUC, against scikit-learn.

Running totals estimate the AUC in constant memory. Ranks of all scores give it exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import jaxops

BATCH_SIZE, MAX_LOG_ODDS = 128, 32


def compute_log_odds(logits, target_class):
    is_other_class = jnp.arange(logits.shape[1]) != target_class
    return logits[:, target_class] - jax.nn.logsumexp(logits, 1, where=is_other_class)


@jax.jit
def update_totals(totals, logits, labels, target_class):
    """A label of -1 is padding."""
    confusion, positives, negatives = totals
    # Bin log-odds: equal bins of probability would put all scores of a rare event in one bin.
    scores = compute_log_odds(logits, target_class).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    return (
        confusion.add(jaxops.joint_count((labels, logits.argmax(1)), confusion.shape)),
        positives.add(scores, where=labels == target_class),
        negatives.add(scores, where=(labels != target_class) & (labels >= 0)),
    )


def compute_roc_auc(positives, negatives):
    """The probability that a positive outscores a negative. Scores in one bin count as a tie."""
    wins = positives * (negatives.cumsum() - negatives / 2)
    return (wins / positives.sum() / negatives.sum()).sum()


@jax.jit
def compute_exact_roc_auc(scores, is_positive):
    """From the mean rank of the positives. Tied scores share their ranks."""
    ordered = jaxops.sort(scores)
    ranks = sum(jaxops.searchsorted(ordered, scores, side) for side in ("left", "right")) / 2
    return (ranks.mean(where=is_positive) - is_positive.sum() / 2) / (~is_positive).sum()


def evaluate_classifier(title, logits, labels, target_class):
    empty = jaxops.StreamingHistogram.empty(2**14, min=-MAX_LOG_ODDS, max=MAX_LOG_ODDS)
    totals = jaxops.Tally.zeros((logits.shape[1],) * 2), empty, empty
    padding = (0, -len(labels) % BATCH_SIZE)
    logit_batches = np.pad(logits, [padding, (0, 0)]).reshape(-1, BATCH_SIZE, logits.shape[1])
    label_batches = np.pad(labels, padding, constant_values=-1).reshape(-1, BATCH_SIZE)
    for batch in zip(logit_batches, label_batches, strict=True):
        totals = update_totals(totals, *batch, target_class)

    confusion = totals[0].to_numpy()
    auc = compute_roc_auc(*(histogram.counts.to_numpy() for histogram in totals[1:]))
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected_auc = metrics.roc_auc_score(labels == target_class, probabilities[:, target_class])
    np.testing.assert_array_equal(confusion, metrics.confusion_matrix(labels, logits.argmax(1)))
    np.testing.assert_allclose(auc, expected_auc, atol=1e-4)
    scores = compute_log_odds(logits, target_class)
    exact_auc = compute_exact_roc_auc(scores, labels == target_class)
    np.testing.assert_allclose(exact_auc, expected_auc, atol=1e-6)
    print(f"{title}: ROC AUC {exact_auc:.5f}, streamed {auc:.5f}, scikit-learn {expected_auc:.5f}")
    print(confusion)


def main():
    x, y = load_digits(return_X_y=True)
    model = LogisticRegression(max_iter=500).fit(x[:600] / 16, y[:600])
    evaluate_classifier("The digit 8", model.decision_function(x[600:] / 16), y[600:], 8)

    # Synthetic scores of a rare event: the probabilities are near 0.0001.
    rng = np.random.default_rng(0)
    labels = (rng.random(20_000) < 0.01).astype(int)
    log_odds = rng.normal(-9 + 0.9 * labels)
    evaluate_classifier("A rare event", np.stack([0 * log_odds, log_odds], 1), labels, 1)


if __name__ == "__main__":
    main()
