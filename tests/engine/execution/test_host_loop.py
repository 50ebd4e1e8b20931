"""The host loop reports progress, stops on request, and resumes from a partial checkpoint."""

from concurrent.futures import CancelledError

import pytest

from lyapjax.core.progress import Progress
from lyapjax.engine.execution.host_loop import ChunkOutcome, HostLoop, iterate_slices
from lyapjax.storage.partial_checkpoint import PartialCheckpoints


def count_to_four(count):
    return ChunkOutcome(count + 1, (count + 1) / 4, is_finished=count + 1 == 4)


def test_progress_is_reported_after_every_chunk():
    fractions = []
    assert HostLoop().run_chunks(count_to_four, 0, fractions.append) == 4
    assert fractions == [0.25, 0.5, 0.75, 1.0]


def test_cancelled_run_resumes_from_last_stored_chunk(tmp_path):
    checkpoints = PartialCheckpoints(tmp_path, interval_seconds=0)
    first = HostLoop(checkpoints)
    with pytest.raises(CancelledError):
        first.run_chunks(
            count_to_four, 0, lambda _: first.stop_event.set(), first.open_checkpoint(1.0)
        )

    second, fractions = HostLoop(checkpoints), []
    assert second.open_checkpoint(2.0).load(0) == 0  # Other inputs have their own state.
    state = second.open_checkpoint(1.0).load(0)
    assert second.run_chunks(count_to_four, state, fractions.append) == 4
    assert fractions == [0.5, 0.75, 1.0]


def test_slices_cover_rows_and_scale_progress(capsys):
    progress, slices, totals = Progress(True), [], []
    for rows in iterate_slices(10, 4, progress):
        slices.append(rows)
        progress.report("rows", 0.5)
        totals.append(progress._bar.n)
    progress.close()
    assert slices == [slice(0, 4), slice(4, 8), slice(8, 10)]
    assert totals == pytest.approx([0.2, 0.6, 0.9])
    assert "rows" in capsys.readouterr().err
