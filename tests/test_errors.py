"""Errors have a specific type, and their `parameter` and `value` attributes identify the invalid input."""

import pickle

import pytest

import tercel
from tercel.errors import CheckpointError, ConfigError, ResourceError


@pytest.mark.parametrize(
    ("settings", "error_type", "parameter", "value"),
    [
        ({"epochs": 0}, ConfigError, "epochs", 0),
        ({"augment": "heavy"}, ConfigError, "augment", "heavy"),
        ({"device": "99"}, ResourceError, "device", "99"),
    ],
)
def test_an_invalid_setting_is_identified_by_the_error(scenes, settings, error_type, parameter, value):
    with pytest.raises(error_type) as exception_info:
        tercel.train(scenes, **settings)
    for error in (exception_info.value, pickle.loads(pickle.dumps(exception_info.value))):
        assert (type(error), error.parameter, error.value) == (error_type, parameter, value)


def test_resuming_a_data_directory_raises_checkpoint_error(scenes):
    with pytest.raises(CheckpointError, match="not a run directory"):
        tercel.train(resume=scenes)
