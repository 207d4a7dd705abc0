import fakes
import numpy as np

from robofeed.episodes import ACTION, TASK
from robofeed.pipeline import Feed


def test_a_table_can_be_built_from_runs_of_episodes(tmp_path):
    root = fakes.write_lerobot(tmp_path, fakes.episodes([4, 6, 5]))
    data = Feed("lerobot", root, shift={ACTION: 1}).data
    assert [data.is_unpacked(n) for n in (ACTION, TASK, data.cameras[0])] == [True, False, False]
    runs = [list(data.unpacked_rows(ACTION, run)) for run in (range(1), range(1, 3))]
    table = data.table(ACTION, lambda: (-block for run in runs for block in run))
    stored = np.concatenate([fakes.action(e, np.arange(n)) for e, n in enumerate([4, 6, 5])])
    assert table.tolist() == (-stored).tolist()
    assert data.gather(ACTION, np.array([1]), np.array([[0]])).tolist() == [[(-stored[5]).tolist()]]
