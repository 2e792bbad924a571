import copy
import json
import pickle

import numpy as np
import pytest

from tercel import Prediction
from tercel.errors import ConfigError

PREDICTION = Prediction(
    size=(64, 64),
    classes=["cat", "dog", "bird"],
    boxes=np.ones((3, 4), np.float32),
    scores=np.float32([3, 2, 1]),
    labels=np.array([0, 1, 0]),
)


@pytest.mark.parametrize(
    ("key", "expected_scores"),
    [
        (PREDICTION.names == "cat", [3, 1]),
        (PREDICTION.names != "cat", [2]),
        (PREDICTION.names == np.str_("dog"), [2]),
        (PREDICTION.names == "bird", []),
        ((PREDICTION.names == "cat") & (PREDICTION.scores > 2), [3]),
        (np.isin(PREDICTION.names, ["dog", "bird"]), [2]),
        (np.nonzero(PREDICTION.labels), [2]),
        ([True, False, True], [3, 1]),
        ([2, 0], [1, 3]),
        ([], []),
        (-1, [1]),
        (np.uint8(1), [2]),
        (slice(1, None), [2, 1]),
    ],
)
def test_valid_indices_select_instances(key, expected_scores):
    assert PREDICTION[key].scores.tolist() == expected_scores


@pytest.mark.parametrize(
    "key", [True, False, np.False_, None, "cat", ["cat"], 0.5, (0, 1), [[0]], [True], np.zeros(0, bool), np.ones(3)]
)
def test_invalid_indices_raise(key):
    with pytest.raises(ConfigError, match="boolean mask of shape"):
        PREDICTION[key]


def test_empty_prediction_filters_by_name():
    empty_prediction = PREDICTION[:0]
    assert (
        len(empty_prediction[empty_prediction.names == "cat"])
        == len(empty_prediction[empty_prediction.names != "cat"])
        == 0
    )
    assert not empty_prediction.names


def test_names_remain_a_list():
    names, expected = PREDICTION.names, ["cat", "dog", "cat"]
    assert (names == expected) is True and (names != expected) is False
    assert names.count("cat") == 2 and "dog" in names and repr(names) == repr(expected)
    assert json.loads(json.dumps(names)) == pickle.loads(pickle.dumps(names)) == copy.deepcopy(names) == expected
    assert [row.names for row in PREDICTION] == [["cat"], ["dog"], ["cat"]]
