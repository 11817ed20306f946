"""What validation data says about how far to trust an answer: one temperature, and what counts as unfamiliar."""

import numpy as np

TEMPERATURES = np.geomspace(1 / 64, 64, 97)
SHRINKAGE = 0.05
UNFAMILIAR_MARGIN = 1.5  # Over the distance that 99% of the validation images stay within.


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(logits)[np.arange(len(labels)), labels]


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature of least log loss. As in Platt's scaling, the targets allow for one more image being wrong, so
    that a small validation set without a mistake does not drive every probability to 1."""
    doubt, classes = 1 / (len(labels) + 2), logits.shape[1]
    targets = np.where(labels[:, None] == np.arange(classes), 1 - doubt, doubt / (classes - 1))
    return float(min(TEMPERATURES, key=lambda temperature: -(targets * log_softmax(logits / temperature)).sum()))


def fit_familiarity(train: np.ndarray, validation: np.ndarray) -> dict[str, np.ndarray]:
    """A Gaussian over the training images' pooled maps, in units of the distance at which an image is unfamiliar."""
    mean = train.mean(0)
    centred = (train - mean).astype(np.float64)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(train))
    whitening = axes / np.sqrt(variances + SHRINKAGE * variances.mean() + 1e-12)
    limit = UNFAMILIAR_MARGIN * np.quantile(strangeness({"mean": mean, "whitening": whitening}, validation), 0.99)
    return {"mean": mean, "whitening": (whitening / max(limit, 1e-12)).astype(np.float32)}


def strangeness(familiarity: dict[str, np.ndarray], pooled: np.ndarray) -> np.ndarray:
    """The Mahalanobis distance from the training images. Above 1 is unfamiliar."""
    return np.linalg.norm((pooled - familiarity["mean"]) @ familiarity["whitening"], axis=1)
