"""Writes stored/training-2, training state of format version 2, with the code of 238a251.

In tests/released/stored: PYTHONPATH=CHECKOUT_OF_THE_RELEASE python ../record_training.py
"""

from pathlib import Path
from unittest import mock

from acdir_server.training.answer_run import AnswerRun
from runs import REWARD, TRAIN

from acdir_server.commands import main

if __name__ == "__main__":
    with mock.patch.object(AnswerRun, "step", side_effect=KeyboardInterrupt):
        assert main([*TRAIN, *REWARD, "--answer_rollouts", "2", "--output", "training-2"]) == 130
    Path("training-2/training-state/lock").unlink(missing_ok=True)
