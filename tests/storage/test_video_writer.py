import io
import os
import sys
from fractions import Fraction

import fakes
import pytest

from robofeed.storage.video_writer import VideoSettings, write_video


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="it takes root on Linux")
def test_encoding_av1_does_not_make_the_caller_real_time():
    policies = []

    def frames():
        for step in range(3):
            policies.append(os.sched_getscheduler(0))
            yield fakes.frame(0, step, size=(64, 64))

    write_video(io.BytesIO(), frames(), (64, 64), VideoSettings("av1", 30, Fraction(30)))
    assert [*policies, os.sched_getscheduler(0)] == [os.SCHED_OTHER] * 4
